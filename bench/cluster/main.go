// Command cluster compares kelp with the stock stack: the same upstream versions
// as separate processes under RootlessKit, in one run and as the same user. It
// needs root to make the test hosts. docs/benchmarks.md has the method.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"regexp"
	"strings"
	"syscall"
	"time"

	"kelp/test/testhost"
)

type options struct {
	kelp, payload, stock, peers string
	starts, singles, bursts     int
	idle                        time.Duration
	only, stacks                *regexp.Regexp
}

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run() (err error) {
	o := options{only: regexp.MustCompile(""), stacks: regexp.MustCompile("")}
	flag.StringVar(&o.kelp, "kelp", "bin/kelp", "the kelp `program`")
	flag.StringVar(&o.payload, "payload", "build/payload", "the `folder` with kelp's runc and pause, which the stock stack uses too")
	flag.IntVar(&o.starts, "starts", 3, "starts of each kind")
	flag.IntVar(&o.singles, "singles", 30, "pods to start one by one")
	flag.IntVar(&o.bursts, "bursts", 1, "times to start 10 and 100 pods at once")
	flag.DurationVar(&o.idle, "idle", 2*time.Minute, "how long the clusters idle")
	flag.TextVar(o.only, "only", o.only, "measure the parts that match this `pattern`: starts, idle, singles, bursts, objects")
	flag.TextVar(o.stacks, "stacks", o.stacks, "measure the stacks that match this `pattern`: kelp, stock")
	out := flag.String("o", "build/bench.json", "the `file` for the samples")
	from := flag.String("publish", "", "measure nothing, and put the run in this `file` into docs")
	flag.Parse()
	if *from != "" {
		return publish(*from, "docs")
	}
	o.stock, o.peers = os.Getenv("STOCK"), os.Getenv("BENCH_PEERS")
	if o.stock == "" || o.peers == "" {
		return errors.New("set STOCK and BENCH_PEERS to the folders that build.sh and peers.sh filled; make bench does")
	}
	if min(o.starts, o.singles, o.bursts) < 1 || o.idle < time.Second || flag.NArg() > 0 || (!o.stacks.MatchString(kelpName) && !o.stacks.MatchString(stockName)) {
		return errors.New("give positive counts, an -idle of at least 1s, -stacks that match one, and no arguments")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	version, err := exec.CommandContext(ctx, o.kelp, "version", "-o", "json").Output()
	var versions struct{ Kelp string }
	if err := errors.Join(err, json.Unmarshal(version, &versions)); err != nil {
		return fmt.Errorf("%s version: %w", o.kelp, err)
	}
	command := "make bench"
	if len(os.Args) > 1 {
		command += " ARGS='" + strings.Join(os.Args[1:], " ") + "'"
	}

	l := &lab{options: o, report: newReport(command, versions.Kelp)}
	if l.network, err = testhost.NewNetwork(testhost.Options{}); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, l.network.Close()) }()
	if err := l.build(ctx); err != nil {
		return err
	}
	// What was measured before a failure is kept.
	failure := l.measure(ctx)
	fmt.Print(l.report.markdown())
	data, err := json.MarshalIndent(l.report, "", " ")
	return errors.Join(failure, err, os.WriteFile(*out, append(data, '\n'), 0o644))
}

func (l *lab) measure(ctx context.Context) error {
	began, working := time.Now(), false
	for _, part := range []struct {
		name    string
		measure func(context.Context) error
		// onRunning is set if it works on the first round's running clusters.
		onRunning bool
	}{
		{"starts", l.measureStarts, false},
		{"idle", l.measureIdle, false},
		{"singles", l.measurePods, true},
		{"bursts", l.measureBursts, true},
		{"objects", l.measureObjects, true},
	} {
		if !l.only.MatchString(part.name) {
			continue
		}
		fmt.Fprintf(os.Stderr, "%s: measuring %s\n", time.Since(began).Round(time.Second), part.name)
		if part.onRunning && !working {
			if err := l.startAll(ctx, l.rounds[0]); err != nil {
				return err
			}
		}
		if err := part.measure(ctx); err != nil {
			return fmt.Errorf("%s: %w", part.name, err)
		}
		working = part.name != "starts"
	}
	return nil
}
