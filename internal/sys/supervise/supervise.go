// Package supervise gives every component one lifecycle. A process starts once
// those that it needs are ready, and is restarted with back-off when it ends.
// Processes stop in the reverse of their order, by SIGTERM and then SIGKILL.
//
// A process that fails before it was ever ready is misconfigured, so the whole
// group stops with its last words.
package supervise

import (
	"context"
	"fmt"
	"io"
	"os/exec"
	"slices"
	"sync"
	"time"
)

// Process describes one supervised process.
type Process struct {
	Name string
	// Command makes the command anew for each start.
	Command func() *exec.Cmd
	// Needs names earlier processes that must have been ready once.
	Needs []string
	// Notifies says that the process reports through package ready. Any other
	// is ready once started, unless it has Await.
	Notifies bool
	// Await is for a program that cannot report, and returns once that works.
	Await func(context.Context) error
	// Log takes the process's output and the supervisor's remarks on it.
	Log io.Writer
	// BeforeStop, if set, runs before the process is asked to stop.
	BeforeStop func()
}

// State is where a process is in its life.
type State string

// The states of a process.
const (
	Waiting    State = "waiting"
	Starting   State = "starting"
	Running    State = "running"
	Restarting State = "restarting"
	Stopped    State = "stopped"
)

// Status is a view of one process.
type Status struct {
	Name     string `json:"name"`
	State    State  `json:"state"`
	PID      int    `json:"pid,omitempty"`
	Restarts int    `json:"restarts"`
	// LastExit says how the process last ended by itself.
	LastExit string `json:"lastExit,omitempty"`
	// CrashLoop is set from the time that the process ends again and again until
	// it has outlived that habit, however well it runs in between.
	CrashLoop bool `json:"crashLoop,omitempty"`
	// Note is what a starting process waits for, or the caveat with which it
	// became ready.
	Note string `json:"note,omitempty"`
}

const (
	firstDelay = 100 * time.Millisecond
	maxDelay   = 30 * time.Second
	// steadyAfter is how long a process must run to earn a quick restart again.
	steadyAfter = 30 * time.Second
	// startKills is how often a process may be killed before it was ever ready.
	startKills         = 3
	defaultStopTimeout = 15 * time.Second
)

// Group is a set of processes that start and stop together.
type Group struct {
	Processes []Process
	// Start starts a command; the default is StartChild.
	Start StartFunc
	// OnChange gets all statuses whenever one changes. Calls do not overlap.
	OnChange func([]Status)
	// StopTimeout is the time from SIGTERM to SIGKILL.
	StopTimeout time.Duration

	mu       sync.Mutex
	statuses []Status
	// endRun stops the present run of a process, by its name.
	endRun map[string]context.CancelFunc
}

// member is a process and its place in the running group.
type member struct {
	Process
	index    int
	wasReady chan struct{}
	stop     context.CancelFunc
	done     chan struct{}
	crashes  crashes
}

// Run supervises the group until ctx ends or a process fails to start, and
// returns when all have stopped.
func (g *Group) Run(ctx context.Context) error {
	for _, p := range g.Processes {
		g.statuses = append(g.statuses, Status{Name: p.Name, State: Waiting})
	}
	g.mu.Lock()
	g.endRun = map[string]context.CancelFunc{}
	g.mu.Unlock()
	failed := make(chan error, len(g.Processes))
	byName := map[string]*member{}
	var members []*member
	for i, p := range g.Processes {
		var needs []*member
		for _, name := range p.Needs {
			needs = append(needs, byName[name])
		}
		own, stop := context.WithCancel(context.WithoutCancel(ctx))
		m := &member{Process: p, index: i, wasReady: make(chan struct{}), stop: stop, done: make(chan struct{})}
		byName[p.Name], members = m, append(members, m)
		go func() {
			defer close(m.done)
			defer g.update(m, func(s *Status) { s.State, s.PID = Stopped, 0 })
			if err := g.keep(own, m, needs); err != nil {
				failed <- err
			}
		}()
	}
	var err error
	select {
	case <-ctx.Done():
	case err = <-failed:
	}
	for _, m := range slices.Backward(members) {
		m.stop()
		<-m.done
	}
	return err
}

// Restart stops a process cleanly and starts it again, which counts as no failure.
func (g *Group) Restart(name string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if endRun := g.endRun[name]; endRun != nil {
		endRun()
	}
}

// keep runs one process again and again until ctx ends.
func (g *Group) keep(ctx context.Context, m *member, needs []*member) error {
	for _, need := range needs {
		select {
		case <-need.wasReady:
		case <-ctx.Done():
			return nil
		}
	}
	delay := firstDelay
	for tries := 1; ; tries++ {
		began := time.Now()
		run, endRun := context.WithCancel(ctx)
		g.mu.Lock()
		g.endRun[m.Name] = endRun
		g.mu.Unlock()
		end := g.runOnce(run, m)
		asked := run.Err() != nil
		if endRun(); ctx.Err() != nil {
			return nil
		} else if asked {
			_, _ = fmt.Fprintf(m.Log, "kelp: restarting %s, as asked\n", m.Name)
			g.update(m, func(s *Status) { s.State, s.PID = Restarting, 0 })
			continue
		}
		if !closed(m.wasReady) && (!end.killed || tries >= startKills) {
			return fmt.Errorf("%s did not start: %s", m.Name, end.reason)
		}
		if time.Since(began) > steadyAfter {
			delay = firstDelay
		}
		_, _ = fmt.Fprintf(m.Log, "kelp: %s ended (%s); restarting in %s\n", m.Name, end.reason, delay)
		m.crashes.add(time.Since(began), end.killed)
		g.update(m, func(s *Status) {
			s.State, s.PID, s.LastExit, s.CrashLoop = Restarting, 0, end.reason, m.crashes.probation > 0
			s.Restarts++
		})
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return nil
		}
		delay = min(2*delay, maxDelay)
	}
}

func (g *Group) update(m *member, change func(*Status)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	change(&g.statuses[m.index])
	if g.OnChange != nil {
		g.OnChange(slices.Clone(g.statuses))
	}
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
