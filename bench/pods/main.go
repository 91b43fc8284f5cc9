// Command pods measures how long a pod takes to start with runc, with runc and a
// user namespace, and with gVisor, in one run. docs/benchmarks.md has the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"slices"

	"kelp/bench/harness"
	"kelp/bench/kube"
)

// A kind is one way to run a pod.
type kind struct {
	name           string
	gvisor, ownIDs bool
}

var (
	runc         = kind{name: "runc"}
	runcOwnIDs   = kind{name: "runc, `hostUsers: false`", ownIDs: true}
	gvisor       = kind{name: "gVisor", gvisor: true}
	gvisorOwnIDs = kind{name: "gVisor, `hostUsers: false`", gvisor: true, ownIDs: true}
)

// firstStarts is how often a new copy of each image is timed. Each takes its size of disk.
const firstStarts = 3

var rounds = flag.Int("rounds", 9, "pod starts for each figure")

func main() { harness.Main(run) }

func run(ctx context.Context, env harness.Env) error {
	l, err := newLab(ctx, env)
	if err != nil {
		return err
	}
	fmt.Printf("Milliseconds from the API request to the program's first connection: medians of %d, with the least and the most.\n", *rounds)

	if err := l.up(ctx, false); err != nil {
		return err
	}
	var byDefault table
	if err := l.takeTurns(ctx, &byDefault, *rounds, runc, runcOwnIDs, gvisor, gvisorOwnIDs); err != nil {
		return err
	}
	title := "ID-mapped root"
	if copied, err := l.copied(ctx); err != nil {
		return err
	} else if copied {
		title = "Default settings; this kernel cannot ID-map the root"
	}
	fmt.Print(byDefault.markdown(title))

	if err := l.up(ctx, true); err != nil {
		return err
	}
	var copies, first table
	if err := l.firstCopies(ctx, &first); err != nil {
		return err
	}
	if err := l.takeTurns(ctx, &copies, *rounds, runc, runcOwnIDs); err != nil {
		return err
	}
	fmt.Print(slices.Concat(copies, first).markdown("Copied root"))
	return nil
}

// takeTurns starts one pod at a time, the kinds in turn, so that a change in the
// machine's load reaches them all. A first round, which pulls, is not counted.
func (l *lab) takeTurns(ctx context.Context, t *table, rounds int, kinds ...kind) error {
	for round := range rounds + 1 {
		for _, image := range imageSet {
			for i := range kinds {
				k := kinds[(i+round)%len(kinds)]
				took, err := l.start(ctx, k, image.Name)
				if err = errors.Join(err, kube.Clear(ctx, l.pods)); err != nil {
					return err
				}
				if round > 0 {
					t.add(kinds, k.name, image.Name, took)
				}
			}
		}
	}
	return nil
}

// firstCopies keeps its pods running, so that each gets a block with no copy yet.
func (l *lab) firstCopies(ctx context.Context, t *table) error {
	first := runcOwnIDs
	first.name += fmt.Sprintf(", an image's first use by a block (of %d)", firstStarts)
	for _, image := range imageSet {
		for range firstStarts {
			took, err := l.start(ctx, first, image.Name)
			if err != nil {
				return err
			}
			t.add([]kind{first}, first.name, image.Name, took)
		}
		if err := kube.Clear(ctx, l.pods); err != nil {
			return err
		}
	}
	return nil
}
