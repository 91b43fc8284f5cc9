// Command scale fills a cluster with ten times the usual number of pods and Services,
// a tenth at a time, so that a cost which grows faster than the job shows.
// docs/benchmarks.md has the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"time"

	"kelp/bench/gauge"
	"kelp/bench/harness"
)

const steps = 10

var (
	nodes    = flag.Int("nodes", 5, "how many nodes, all on one host")
	pods     = flag.Int("pods", 1000, "how many pods")
	services = flag.Int("services", 5000, "how many Services, each of one pod")
	rest     = flag.Duration("rest", 8*time.Second, "how long the cluster rests after each step")
)

func main() { harness.Main(run) }

func run(ctx context.Context, env harness.Env) error {
	if *pods%steps != 0 || *services%steps != 0 || *pods > *nodes*podsPerNode {
		return fmt.Errorf("-pods and -services must be multiples of %d, and a node holds %d pods", steps, podsPerNode)
	}
	l, err := up(ctx, env)
	if err != nil {
		return err
	}
	fmt.Print("| Step | Time, s | CPU, s | CPU at rest, % | Control plane, MB | Node processes, MB | All else, MB |\n|---|--:|--:|--:|--:|--:|--:|\n")
	step := func(name string, work func() error) {
		if err == nil {
			if err = l.measure(ctx, name, work); err != nil {
				err = fmt.Errorf("%s: %w", name, err)
			}
		}
	}
	step(fmt.Sprintf("%d empty nodes", *nodes), func() error { return nil })
	for i := range steps {
		step(fmt.Sprintf("To %d pods", (i+1)**pods/steps), func() error { return l.addPods(ctx, *pods/steps) })
	}
	for i := range steps {
		step(fmt.Sprintf("To %d Services", (i+1)**services/steps), func() error { return l.addServices(ctx, *services/steps) })
	}
	step("One more Service, of all pods", func() error { return l.addLastService(ctx, "all", everyPod) })
	if err != nil {
		return err
	}
	return l.checkAll(ctx)
}

// measure prints a row: what the work took, and then what the cluster uses at rest.
func (l *lab) measure(ctx context.Context, name string, work func() error) error {
	var failed error
	find := func(words ...string) gauge.Processes {
		found, err := gauge.Of(l.user, words...)
		failed = errors.Join(failed, err)
		return found
	}
	before, began := find().CPUTimeWithChildren(), time.Now()
	if err := work(); err != nil {
		return err
	}
	took, all := time.Since(began), find()
	used := all.CPUTimeWithChildren() - before

	failed = errors.Join(failed, harness.Sleep(ctx, *rest/2))
	before, began = all.CPUTimeWithChildren(), time.Now()
	failed = errors.Join(failed, harness.Sleep(ctx, *rest/2))
	atRest := 100 * (all.CPUTimeWithChildren() - before).Seconds() / time.Since(began).Seconds()

	const anonymous = "Pss_Anon"
	controlPlane, nodeProcesses := find("kelp-kube control-plane").Megabytes(anonymous), find("kubelet node").Megabytes(anonymous)
	fmt.Printf("| %s | %.1f | %.1f | %.0f | %.0f | %.0f | %.0f |\n", name, took.Seconds(), used.Seconds(), atRest,
		controlPlane, nodeProcesses, all.Megabytes(anonymous)-controlPlane-nodeProcesses)
	return failed
}
