package idle

import (
	"context"
	"runtime/debug"
	"time"
)

const (
	memoryPeriod = time.Second
	// A process is quiet once it has allocated at most quietBytes in each of quietPeriods.
	quietBytes, quietPeriods = 1 << 20, 2
	// A burst is over after so many periods below its rate.
	burstEndPeriods = 3
	// Values of GOGC: the percentage by which the heap may grow between
	// collections. Go's default is 100.
	burstGCPercent, normalGCPercent = 200, 50
	// leastGarbage is the fewest bytes that are worth a collection.
	leastGarbage = 4 << 20
	// startTime is longer than a cluster usually takes to start.
	startTime = 10 * time.Second
)

// MemoryOptions fit the memory policy to a process.
type MemoryOptions struct {
	// Bursts is for a process that polls every pod, and so is never quiet on a
	// full node. It collects less often during a burst of work and more often
	// otherwise, and releases memory at the burst's end.
	Bursts bool
}

// ReleaseMemory returns unused memory to the kernel once after each piece of
// work, until ctx ends. By itself, Go holds on to twice its live heap.
func ReleaseMemory(ctx context.Context, o MemoryOptions) {
	p := memoryPolicy{MemoryOptions: o}
	if p.inBurst() {
		debug.SetGCPercent(burstGCPercent)
	}
	var m meter
	for tick := time.Tick(memoryPeriod); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
		action := p.next(m.read())
		if action.gcPercent != 0 {
			debug.SetGCPercent(action.gcPercent)
		}
		if action.release {
			debug.FreeOSMemory()
		}
	}
}

// ReleaseAfterStart returns the garbage of its start to the kernel, for a process that
// allocates too little afterwards for Go to do so.
func ReleaseAfterStart() { time.AfterFunc(startTime, debug.FreeOSMemory) }

// memoryPolicy decides what to do after each memoryPeriod. The start of a
// process counts as a burst.
type memoryPolicy struct {
	MemoryOptions
	// How many periods in a row were quiet, and how many were below a burst's rate.
	quiet, sinceBurst int
	// sinceRelease is the bytes allocated since memory was last released.
	sinceRelease uint64
}

type memoryAction struct {
	// gcPercent is the new GOGC, or 0 to leave it.
	gcPercent int
	release   bool
}

func (p *memoryPolicy) inBurst() bool { return p.Bursts && p.sinceBurst < burstEndPeriods }

func (p *memoryPolicy) next(h reading) (action memoryAction) {
	wasInBurst := p.inBurst()
	p.sinceRelease += h.recent
	if p.quiet++; h.recent > quietBytes {
		p.quiet = 0
	}
	// At the normal setting, a burst would need a collection in every period.
	if p.sinceBurst++; h.recent > h.live*normalGCPercent/100 {
		p.sinceBurst = 0
	}

	switch {
	case p.inBurst() && wasInBurst:
		return action
	case p.inBurst():
		return memoryAction{gcPercent: burstGCPercent}
	case wasInBurst:
		action.gcPercent = normalGCPercent
	}
	// A collection costs in proportion to the live heap, so a larger one waits for more garbage.
	if (wasInBurst || p.quiet >= quietPeriods) && p.sinceRelease >= max(leastGarbage, h.live/4) {
		action.release, p.sinceRelease = true, 0
	}
	return action
}
