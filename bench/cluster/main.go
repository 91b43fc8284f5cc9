// Command cluster compares kelp with the stock stack: the same upstream versions
// as separate processes under RootlessKit, in one run and as the same user.
// docs/benchmarks.md has the method. "cluster publish FILE" measures nothing, and
// puts the run in that file into docs.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"time"

	"kelp/bench/harness"
)

type options struct {
	payload, stock, peers, out string
	starts, singles, bursts    int
	idle, steady               time.Duration
	only, stacks               *regexp.Regexp
}

func main() {
	if len(os.Args) == 3 && os.Args[1] == "publish" {
		harness.Exit(publish(os.Args[2], "docs"))
	}
	o := options{stock: os.Getenv("STOCK"), peers: os.Getenv("BENCH_PEERS")}
	flag.StringVar(&o.payload, "payload", "build/payload", "the `folder` with kelp's runc and pause, which the stock stack uses too")
	flag.IntVar(&o.starts, "starts", 3, "starts of each kind")
	flag.IntVar(&o.singles, "singles", 30, "pods to start one by one")
	flag.IntVar(&o.bursts, "bursts", 1, "times to start 10 and 100 pods at once")
	flag.DurationVar(&o.idle, "idle", 2*time.Minute, "how long the clusters idle")
	flag.DurationVar(&o.steady, "steady", 10*time.Second, "how long memory must be steady before it is read")
	flag.StringVar(&o.out, "o", "build/bench.json", "the `file` for the samples")
	o.only = harness.PatternFlag("only", "measure the parts that match this `pattern`: starts, idle, singles, bursts, objects")
	o.stacks = harness.PatternFlag("stacks", "measure the stacks that match this `pattern`: kelp, stock")
	harness.Main(func(ctx context.Context, env harness.Env) error { return run(ctx, &lab{options: o, Env: env}) })
}

func run(ctx context.Context, l *lab) error {
	if l.stock == "" || l.peers == "" {
		return errors.New("set STOCK and BENCH_PEERS to the folders that build.sh and peers.sh filled; make bench does")
	}
	if !l.stacks.MatchString(kelpName) && !l.stacks.MatchString(stockName) {
		return fmt.Errorf("-stacks matches neither %s nor %s", kelpName, stockName)
	}
	version, err := exec.CommandContext(ctx, l.Kelp, "version", "-o", "json").Output()
	var versions struct{ Kelp string }
	if err := errors.Join(err, json.Unmarshal(version, &versions)); err != nil {
		return fmt.Errorf("%s version: %w", l.Kelp, err)
	}
	command := "make bench"
	if len(os.Args) > 1 {
		command += " ARGS='" + strings.Join(os.Args[1:], " ") + "'"
	}
	l.report = newReport(command, versions.Kelp)
	if err := l.build(ctx); err != nil {
		return err
	}
	// What was measured before a failure is kept.
	failure := l.measure(ctx)
	fmt.Print(l.report.markdown())
	data, err := json.MarshalIndent(l.report, "", " ")
	return errors.Join(failure, err, os.WriteFile(l.out, append(data, '\n'), 0o644))
}

// measure runs the parts. Each starts clusters of its own, and stops them.
func (l *lab) measure(ctx context.Context) error {
	for _, part := range []struct {
		name    string
		measure func(context.Context) error
	}{
		{"starts", l.measureStarts},
		{"idle", l.measureIdle},
		{"singles", l.measureSingles},
		{"bursts", l.measureBursts},
		{"objects", l.measureObjects},
	} {
		if !l.only.MatchString(part.name) {
			continue
		}
		began := time.Now()
		if err := part.measure(ctx); err != nil {
			return fmt.Errorf("%s: %w", part.name, err)
		}
		fmt.Fprintf(os.Stderr, "measured %s in %s\n", part.name, time.Since(began).Round(time.Second))
	}
	return nil
}
