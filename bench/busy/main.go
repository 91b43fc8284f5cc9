// Command busy measures how much busy pods slow the API. docs/benchmarks.md has the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/prometheus/procfs"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kelp/bench/harness"
)

var (
	perCore = flag.Int("loops", 8, "busy loops for each core")
	rounds  = flag.Int("rounds", 3, "how often to measure the idle and the busy cluster in turn")
	calls   = flag.Int("calls", 1000, "calls in each round")
	settle  = flag.Duration("settle", 4*time.Second, "the wait between starting the loops and measuring")
	only    = harness.PatternFlag("only", "a `pattern` for the loads to try")
)

// gap is the pause between two calls.
const gap = 5 * time.Millisecond

// A load is a way to spread the loops.
type load struct {
	name string
	// podEach is set if each loop has a pod, and prefix comes before each loop's command.
	podEach, gvisor bool
	prefix          string
}

var loads = []load{
	{name: "one pod"},
	{name: "a pod for each loop", podEach: true},
	{name: "a session for each loop", prefix: "setsid"},
	{name: "one gVisor pod", gvisor: true},
}

func main() { harness.Main(run) }

func run(ctx context.Context, env harness.Env) error {
	l, err := newLab(ctx, env)
	if err != nil {
		return err
	}
	loops := *perCore * runtime.NumCPU()
	fmt.Printf("Milliseconds to get a Node, idle and beside %d busy loops, from %d calls each.\n", loops, *rounds**calls)
	fmt.Println("| Loops in | Idle, median | Busy, median | Idle, 99th percentile | Busy, 99th percentile | Ratio | Machine's use when idle | Loops' share |")
	fmt.Println("|---|---|---|---|---|---|---|---|")
	for _, load := range loads {
		if only.MatchString(load.name) {
			if err := l.compare(ctx, load, loops); err != nil {
				return fmt.Errorf("%s: %w", load.name, err)
			}
		}
	}
	return nil
}

// A sample is the calls of one or more rounds, and the seconds of all cores meanwhile.
type sample struct {
	took []time.Duration
	// all is how many passed, used how many of them were not idle, and nice how many were lowered programs'.
	all, used, nice float64
}

func (s *sample) percentile(p int) float64 {
	slices.Sort(s.took)
	return s.took[(len(s.took)-1)*p/100].Seconds() * 1000
}

func (l *lab) compare(ctx context.Context, load load, loops int) error {
	if err := l.start(ctx, load, loops); err != nil {
		return err
	}
	var idle, busy sample
	for range *rounds {
		if err := l.measure(ctx, &idle); err != nil {
			return err
		}
		if err := l.whileBusy(ctx, func() error { return l.measure(ctx, &busy) }); err != nil {
			return err
		}
	}
	fmt.Printf("| %s | %.2f | %.2f | %.2f | %.2f | %.2f | %.0f%% | %.0f%% |\n", load.name, idle.percentile(50), busy.percentile(50),
		idle.percentile(99), busy.percentile(99), busy.percentile(99)/idle.percentile(99), 100*idle.used/idle.all, 100*busy.nice/busy.all)
	return l.clear(ctx)
}

// measure adds a round to s. It fails if the node is not ready.
func (l *lab) measure(ctx context.Context, s *sample) error {
	if err := harness.Sleep(ctx, *settle); err != nil {
		return err
	}
	if err := s.addMachine(-1); err != nil {
		return err
	}
	for range *calls {
		time.Sleep(gap)
		began := time.Now()
		node, err := l.api.Nodes().Get(ctx, "kelp", metav1.GetOptions{})
		if err != nil {
			return err
		}
		s.took = append(s.took, time.Since(began))
		if !slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue && c.LastTransitionTime.Time.Before(l.up)
		}) {
			return errors.New("the node has not stayed ready")
		}
	}
	return s.addMachine(1)
}

// addMachine adds the machine's times so far, with a sign.
func (s *sample) addMachine(sign float64) error {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return err
	}
	stat, err := proc.Stat()
	t := stat.CPUTotal
	used := t.User + t.Nice + t.System + t.IRQ + t.SoftIRQ + t.Steal
	s.all, s.used, s.nice = s.all+sign*(used+t.Idle+t.Iowait), s.used+sign*used, s.nice+sign*t.Nice
	return err
}
