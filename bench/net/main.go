// Command net compares kelp's network with the bare host's and with other
// rootless networks, between two test hosts and in one run. It needs root to
// make the hosts; everything that it measures runs as an ordinary user.
// docs/benchmarks.md has the method.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"regexp"
	"time"
)

type options struct {
	kelp, peers, mtu string
	rounds           int
	length           time.Duration
	only, contenders *regexp.Regexp
}

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run() error {
	if len(os.Args) == 3 && os.Args[1] == workerWord {
		return work(os.Args[2])
	}
	o := options{only: regexp.MustCompile(""), contenders: regexp.MustCompile("")}
	flag.StringVar(&o.kelp, "kelp", "bin/kelp", "the kelp `program`")
	flag.StringVar(&o.peers, "peers", "", "the `folder` that peers.sh filled")
	flag.StringVar(&o.mtu, "mtu", "65520", "the `MTU` of pasta and slirp4netns")
	flag.IntVar(&o.rounds, "rounds", 7, "measurements for each figure")
	flag.DurationVar(&o.length, "length", 300*time.Millisecond, "length of one measurement")
	flag.TextVar(o.only, "only", o.only, "measure the figures that match this `pattern`")
	flag.TextVar(o.contenders, "contenders", o.contenders, "measure the contenders that match this `pattern`")
	flag.Parse()
	if o.peers == "" || o.rounds < 1 || o.length <= 0 || flag.NArg() > 0 {
		return fmt.Errorf("give -peers, and a positive -rounds and -length; make bench-net does")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()

	l, err := newLab(ctx, o)
	if err != nil {
		return err
	}
	defer l.network.Close()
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
