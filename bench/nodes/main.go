// Command nodes grows a cluster one host at a time, and measures how the time to
// join and each node's memory grow with it. docs/benchmarks.md has the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"time"

	"kelp/bench/harness"
)

var (
	nodes = flag.Int("nodes", 13, "how many nodes the cluster grows to")
	step  = flag.Int("step", 4, "joins for each row")
	rest  = flag.Duration("rest", 20*time.Second, "how long the cluster idles before each row's memory is read")
)

func main() { harness.Main(run) }

func run(ctx context.Context, env harness.Env) (err error) {
	if *nodes < 2 {
		return errors.New("-nodes must be at least 2")
	}
	l := &lab{Env: env}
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
