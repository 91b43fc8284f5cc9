package supervise

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"syscall"
	"time"

	"kelp/internal/ready"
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
	g.update(m, func(s *Status) { s.State, s.PID = Starting, cmd.Process.Pid })

	isReady := make(chan struct{})
	go func() {
		if n, _ := readyR.Read(make([]byte, 1)); n == 1 || !m.Notifies {
			close(isReady)
		}
	}()
	for waitReady := isReady; ; {
		select {
		case <-waitReady:
			waitReady = nil
			g.update(m, func(s *Status) { s.State = Running })
			if !closed(m.wasReady) {
				close(m.wasReady)
			}
		case status := <-exited:
			output.Close()
			return ending{reason: output.Explain(status), killed: status.Signaled()}
		case <-ctx.Done():
			if m.BeforeStop != nil && closed(isReady) {
				m.BeforeStop()
			}
			g.terminate(m, cmd.Process, exited)
			return ending{}
		}
	}
}

func (g *Group) terminate(m *member, p *os.Process, exited <-chan syscall.WaitStatus) {
	timeout := cmp.Or(g.StopTimeout, defaultStopTimeout)
	_ = p.Signal(syscall.SIGTERM)
	select {
	case <-exited:
	case <-time.After(timeout):
		_, _ = fmt.Fprintf(m.Log, "kelp: %s did not stop within %s; killing it\n", m.Name, timeout)
		_ = p.Kill()
		<-exited
	}
}
