// Command nodes grows a cluster one host at a time, and measures how the time to
// join and each node's memory grow with it. It needs root to make test hosts;
// kelp runs there as ordinary users. docs/benchmarks.md has the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"time"

	"kelp/test/testhost"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run() (err error) {
	kelp := flag.String("kelp", "bin/kelp", "the kelp `program`")
	nodes := flag.Int("nodes", 13, "how many nodes the cluster grows to")
	step := flag.Int("step", 4, "joins for each row")
	rest := flag.Duration("rest", 20*time.Second, "how long the cluster idles before each row's memory is read")
	flag.Parse()
	if *nodes < 2 || *step < 1 || *rest <= 0 || flag.NArg() > 0 {
		return errors.New("give at least 2 -nodes, a positive -step and -rest, and no arguments")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	l := &lab{kelp: *kelp}
	if l.network, err = testhost.NewNetwork(testhost.Options{}); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, l.network.Close()) }()
	if err := l.up(ctx); err != nil {
		return err
	}
	var rows []row
	for len(l.users) < *nodes {
		var r row
		for range min(*step, *nodes-len(l.users)) {
			took, err := l.join(ctx)
			if err != nil {
				return err
			}
			fmt.Fprintf(os.Stderr, "node %d joined in %.1fs\n", len(l.users), took.Seconds())
			r.joins = append(r.joins, took.Seconds())
		}
		if r.nodes, err = l.idle(ctx, *rest); err != nil {
			return err
		}
		rows = append(rows, r)
	}
	if err := l.checkHealth(ctx); err != nil {
		return err
	}
	fmt.Print(markdown(rows))
	return nil
}
