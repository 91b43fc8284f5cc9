package trim

import (
	"context"
	"runtime/debug"
	"time"
)

const (
	pacePeriod = time.Second
	// The heap may grow by this percentage between collections. Go's own is 100.
	burstGrowth, steadyGrowth = 200, 50
	// burstEnd is for how many looks a burst must have been over.
	burstEnd = 3
)

// Pace spends memory to save collections during a burst of work, and takes it
// back afterwards, until ctx ends. It is for a process that polls every pod, and
// so with many pods never falls quiet enough for Run.
func Pace(ctx context.Context) {
	var p pacer // A start is a burst.
	debug.SetGCPercent(burstGrowth)
	every(ctx, pacePeriod, func(allocated, live uint64) {
		was := p.inBurst()
		switch p.look(allocated, live); {
		case p.inBurst() && !was:
			debug.SetGCPercent(burstGrowth)
		case was && !p.inBurst():
			debug.SetGCPercent(steadyGrowth)
			giveBack()
		}
	})
}

// pacer tells a burst from the bytes allocated so far.
type pacer struct {
	lastLook uint64
	calm     int
}

// look is called once a pacePeriod. A burst would need a collection at about every look.
func (p *pacer) look(allocated, live uint64) {
	if p.calm++; allocated-p.lastLook > live*steadyGrowth/100 {
		p.calm = 0
	}
	p.lastLook = allocated
}

func (p *pacer) inBurst() bool { return p.calm < burstEnd }
