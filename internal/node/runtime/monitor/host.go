package monitor

import (
	"context"
	"sync"
	"time"

	"kelp/internal/node/runtime/proctree"
)

// measureLife is for how long a measurement stands if its container does nothing. Its
// share of the pages that others map too may change meanwhile.
const measureLife = time.Minute

// hostGauge is the gauge of a container whose processes are the host's own.
type hostGauge struct {
	processes *proctree.Set

	mu sync.Mutex
	// memory is the last exact measurement, which goes with sample.
	memory   proctree.Memory
	sample   proctree.Sample
	measured time.Time
}

func (g *hostGauge) held(_ context.Context, s proctree.Sample, limit uint64) (uint64, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if limit == 0 || s.HeldAtMost <= limit {
		// What counted more than once at the last measurement probably still does.
		repeated := g.sample.HeldAtMost - min(g.sample.HeldAtMost, g.memory.Held())
		return max(s.HeldAtMost-min(s.HeldAtMost, repeated), s.HeldAtLeast), nil
	}
	if g.refresh(s); g.memory.Held() > limit {
		// Processes are read one by one, so a page can count twice while those
		// that share it end. It takes two passes to be sure.
		g.measure(s)
	}
	return g.memory.Held(), nil
}

func (g *hostGauge) usage(_ context.Context, s proctree.Sample) (proctree.Usage, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.refresh(s)
	return proctree.Usage{Work: s.Work, Memory: g.memory}, nil
}

// refresh measures again if the container may have touched or freed a page since the last time.
func (g *hostGauge) refresh(s proctree.Sample) {
	last := g.sample
	if s.MinorFaults != last.MinorFaults || s.MajorFaults != last.MajorFaults || s.HeldAtMost != last.HeldAtMost || time.Since(g.measured) > measureLife {
		g.measure(s)
	}
}

func (g *hostGauge) measure(s proctree.Sample) {
	g.memory, g.sample, g.measured = g.processes.Memory(), s, time.Now()
}

// kill leaves it to the shim to find any process that has started since the census.
func (g *hostGauge) kill(context.Context) error {
	g.processes.Kill()
	return nil
}
