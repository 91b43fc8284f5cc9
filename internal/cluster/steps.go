package cluster

import (
	"fmt"
	"strings"

	"kelp/internal/keeper"
	"kelp/internal/layout"
	"kelp/internal/supervise"
)

// steps shows the start of the components as they come up.
type steps struct {
	p    Progress
	done map[string]func()
	last keeper.Status
}

var stepNames = map[string]string{
	layout.ControlPlane: "Starting the control plane",
	layout.Containerd:   "Starting containerd",
	layout.Node:         "Starting the node",
}

func newSteps(p Progress) *steps { return &steps{p: p, done: map[string]func(){}} }

func (s *steps) show(status keeper.Status) {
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

func (s *steps) finish() {
	for _, done := range s.done {
		if done != nil {
			done()
		}
	}
}

// explain adds to err what was being waited for.
func (s *steps) explain(err error) error {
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
