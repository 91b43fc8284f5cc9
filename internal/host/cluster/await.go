package cluster

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"kelp/internal/contract/nodefs"
	"kelp/internal/host/keeper"
	"kelp/internal/host/state"
	"kelp/internal/sys/supervise"
)

// componentProgress shows the start of the components as they come up.
type componentProgress struct {
	p    Progress
	done map[string]func()
	last keeper.Status
}

var stepNames = map[string]string{
	nodefs.ControlPlane: "Starting the control plane",
	nodefs.Containerd:   "Starting containerd",
	nodefs.Node:         "Starting the node",
}

func newComponentProgress(p Progress) *componentProgress {
	return &componentProgress{p: p, done: map[string]func(){}}
}

func (s *componentProgress) show(status keeper.Status) {
	s.last = status
	for _, c := range status.Components {
		name, shown := stepNames[c.Name]
		done, begun := s.done[c.Name]
		switch {
		case shown && !begun && c.State == supervise.Starting:
			s.done[c.Name] = s.p.Step(name)
		case done != nil && c.State == supervise.Running:
			done()
			s.done[c.Name] = nil
		}
	}
}

func (s *componentProgress) finish() {
	for _, done := range s.done {
		if done != nil {
			done()
		}
	}
}

// explain adds to err what was being waited for.
func (s *componentProgress) explain(err error) error {
	var waiting []string
	for _, c := range s.last.Components {
		switch c.State {
		case supervise.Starting:
			waiting = append(waiting, strings.TrimSuffix(c.Name+" ("+c.Note+")", " ()"))
		case supervise.Restarting:
			waiting = append(waiting, fmt.Sprintf("%s (%s)", c.Name, c.LastExit))
		}
	}
	if err == nil || len(waiting) == 0 {
		return err
	}
	return fmt.Errorf("%w while waiting for %s", err, strings.Join(waiting, " and "))
}

// awaitChild follows a keeper that this process started until its cluster is up.
func awaitChild(ctx context.Context, c state.Cluster, child *keeper.Child, p Progress) (keeper.Status, error) {
	steps := newComponentProgress(p)
	for {
		status, err := client(c).AwaitRunning(ctx, steps.show)
		if !errors.Is(err, keeper.ErrAbsent) {
			return status, steps.explain(err)
		}
		// It does not listen yet, or no longer.
		select {
		case <-child.Done():
			if child.Err() == nil {
				return status, errors.New("another command stopped the cluster as it started")
			}
			return status, child.Err()
		case <-time.After(5 * time.Millisecond):
		}
	}
}
