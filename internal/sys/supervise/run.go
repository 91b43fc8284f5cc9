package supervise

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"time"

	"kelp/internal/sys/ready"
)

// ending is how one run of a process ended.
type ending struct {
	reason string
	killed bool
}

// runOnce starts the process and waits for its end. When ctx ends, it stops it.
func (g *Group) runOnce(ctx context.Context, m *member) ending {
	output, err := Capture(m.Log)
	if err != nil {
		return ending{reason: err.Error()}
	}
	defer output.Close()
	readyR, readyW, err := os.Pipe()
	if err != nil {
		return ending{reason: err.Error()}
	}
	defer readyR.Close()

	cmd := m.Command()
	cmd.Stdout, cmd.Stderr = output.File(), output.File()
	if m.Notifies {
		cmd.Env = append(cmd.Environ(), fmt.Sprintf("%s=%d", ready.Env, 3+len(cmd.ExtraFiles)))
		cmd.ExtraFiles = append(cmd.ExtraFiles, readyW)
	}
	start := g.Start
	if start == nil {
		start = StartChild
	}
	exited, err := start(cmd)
	readyW.Close()
	if err != nil {
		return ending{reason: err.Error()}
	}
	g.update(m, func(s *Status) { s.State, s.PID, s.Note = Starting, cmd.Process.Pid, "" })

	reports, ended := make(chan string), make(chan struct{})
	defer close(ended)
	awaiting, stopAwaiting := context.WithCancel(ctx)
	defer stopAwaiting()
	go func() {
		var source io.Reader = readyR
		if m.Await != nil {
			if err := m.Await(awaiting); err != nil {
				source = strings.NewReader(ready.WaitingPrefix + err.Error())
			} else {
				source = strings.NewReader("\n")
			}
		} else if !m.Notifies {
			source = strings.NewReader("\n")
		}
		for lines := bufio.NewScanner(source); lines.Scan(); {
			select {
			case reports <- lines.Text():
			case <-ended:
			}
		}
	}()
	var recovered <-chan time.Time
	for isReady := false; ; {
		select {
		case <-recovered:
			g.update(m, func(s *Status) { s.CrashLoop = false })
		case line := <-reports:
			if cause, waiting := strings.CutPrefix(line, ready.WaitingPrefix); waiting {
				g.update(m, func(s *Status) { s.Note = cause })
				continue
			}
			isReady = true
			if m.crashes.probation > 0 {
				recovered = time.After(m.crashes.probation)
			}
			g.update(m, func(s *Status) { s.State, s.Note = Running, line })
			if !closed(m.wasReady) {
				close(m.wasReady)
			}
		case status := <-exited:
			output.Close()
			return ending{reason: output.Explain(status), killed: status.Signaled()}
		case <-ctx.Done():
			if m.BeforeStop != nil && isReady {
				m.BeforeStop()
			}
			g.terminate(m, cmd.Process, exited)
			return ending{}
		}
	}
}

func (g *Group) terminate(m *member, p *os.Process, exited <-chan syscall.WaitStatus) {
	timeout := cmp.Or(g.StopTimeout, defaultStopTimeout)
	// A process that was stopped by a signal acts on none until it runs again.
	_, _ = p.Signal(syscall.SIGTERM), p.Signal(syscall.SIGCONT)
	select {
	case <-exited:
	case <-time.After(timeout):
		_, _ = fmt.Fprintf(m.Log, "kelp: %s did not stop within %s; killing it\n", m.Name, timeout)
		_ = p.Kill()
		<-exited
	}
}
