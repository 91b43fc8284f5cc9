// Command net compares kelp's network with the bare host's and with other
// rootless networks, between two test hosts and in one run.
// docs/benchmarks.md has the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"regexp"
	"time"

	"kelp/bench/harness"
)

type options struct {
	peers, mtu       string
	rounds           int
	length           time.Duration
	only, contenders *regexp.Regexp
}

func main() {
	if len(os.Args) == 3 && os.Args[1] == workerWord {
		harness.Exit(work(os.Args[2]))
	}
	var o options
	flag.StringVar(&o.peers, "peers", "", "the `folder` that peers.sh filled")
	flag.StringVar(&o.mtu, "mtu", "65520", "the `MTU` of pasta and slirp4netns")
	flag.IntVar(&o.rounds, "rounds", 7, "measurements for each figure")
	flag.DurationVar(&o.length, "length", 300*time.Millisecond, "length of one measurement")
	o.only = harness.PatternFlag("only", "measure the figures that match this `pattern`")
	o.contenders = harness.PatternFlag("contenders", "measure the contenders that match this `pattern`")
	harness.Main(func(ctx context.Context, env harness.Env) error { return run(ctx, &lab{options: o, Env: env}) })
}

func run(ctx context.Context, l *lab) error {
	if l.peers == "" {
		return errors.New("give -peers; make bench-net does")
	}
	if err := l.build(ctx); err != nil {
		return err
	}
	if err := l.start(ctx); err != nil {
		return err
	}
	results, err := l.measure(ctx)
	if err != nil {
		return err
	}
	fmt.Print(l.report(results))
	return l.measureKelpAlone(ctx)
}
