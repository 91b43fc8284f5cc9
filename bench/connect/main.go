// Command connect measures what kelp connect adds to the start of a program.
// docs/benchmarks.md has the method.
package main

import (
	"context"
	"flag"
	"fmt"
	"strings"
	"time"

	"kelp/bench/gauge"
	"kelp/bench/harness"
	"kelp/test/testhost"
)

// commands are compared with the first. The second is the least that any way into new namespaces costs.
var commands = []string{
	"true",
	"unshare --user --net --mount true",
	"kelp connect -- true",
	"kelp connect --serve web -- true",
}

var rounds = flag.Int("rounds", 31, "runs for each figure")

func main() { harness.Main(run) }

func run(ctx context.Context, env harness.Env) error {
	u, err := env.AddUser("host", testhost.UserOptions{})
	if err != nil {
		return err
	} else if _, err := u.Run(ctx, "sh", "-ec", "kelp up; kelp kubectl create service clusterip web --tcp 80"); err != nil {
		return err
	}
	times := make([][]float64, len(commands))
	for range *rounds {
		for i, command := range commands {
			// No run pays for the kernel's cleaning up after the last.
			if err := harness.Sleep(ctx, 300*time.Millisecond); err != nil {
				return err
			}
			words, began := strings.Fields(command), time.Now()
			if _, err := u.Run(ctx, words[0], words[1:]...); err != nil {
				return err
			}
			times[i] = append(times[i], time.Since(began).Seconds()*1000)
		}
	}
	fmt.Printf("Milliseconds: medians of %d, with the least and the most, and what the median adds to the first.\n", *rounds)
	for i, command := range commands {
		fmt.Printf("| `%s` | %s | %.0f |\n", command, gauge.Spread(times[i]), gauge.Median(times[i])-gauge.Median(times[0]))
	}
	return nil
}
