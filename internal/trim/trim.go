// Package trim lessens what a long-lived process costs whenever it falls quiet,
// which it tells by how little it allocates. Go's defaults suit a busy server,
// and not a cluster that mostly idles on someone's laptop.
package trim

import (
	"context"
	"os"
	"runtime/debug"
	"runtime/metrics"
	"slices"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const (
	period = 2 * time.Second
	// quietBytes is the most that a quiet process allocates in a period.
	quietBytes = 2 << 20
	// worthBytes is the least garbage that is worth a collection.
	worthBytes = 4 << 20
)

// Run gives back the memory that this process no longer uses, until ctx ends.
// By itself, Go keeps twice its live heap in hand.
func Run(ctx context.Context) {
	var p policy
	every(ctx, period, func(allocated, live uint64) {
		if p.due(allocated, live) {
			giveBack()
		}
	})
}

func giveBack() {
	debug.FreeOSMemory()
	unmapProgram()
}

// every calls look with the bytes allocated so far, and those live at the last collection.
func every(ctx context.Context, period time.Duration, look func(allocated, live uint64)) {
	tick := time.NewTicker(period)
	defer tick.Stop()
	heap := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}, {Name: "/gc/heap/live:bytes"}}
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
			metrics.Read(heap)
			look(heap[0].Value.Uint64(), heap[1].Value.Uint64())
		}
	}
}

// policy decides when to trim, from the bytes allocated so far.
type policy struct {
	lastLook, lastTrim uint64
}

// due is called once a period. A collection costs in proportion to the live
// heap, so a larger one waits for more garbage.
func (p *policy) due(allocated, live uint64) bool {
	quiet := allocated-p.lastLook <= quietBytes
	p.lastLook = allocated
	if !quiet || allocated-p.lastTrim < max(worthBytes, live/4) {
		return false
	}
	p.lastTrim = allocated
	return true
}

// unmapProgram lets go of the program's code and constants, most of which only
// past work needed. They stay in the page cache until the host wants the room,
// and what is still in use is mapped again. A failure costs only that saving.
func unmapProgram() {
	program, err := os.Executable()
	if err != nil || relocated() {
		return
	}
	self, err := procfs.Self()
	if err != nil {
		return
	}
	maps, _ := self.ProcMaps()
	for _, m := range maps {
		if m.Pathname == program && !m.Perms.Write {
			_, _, _ = unix.Syscall(unix.SYS_MADVISE, m.StartAddr, m.EndAddr-m.StartAddr, unix.MADV_DONTNEED)
		}
	}
}

// relocated reports whether a loader may have written to pages that are now
// read-only, and which the file could therefore not bring back.
func relocated() bool {
	info, ok := debug.ReadBuildInfo()
	return !ok ||
		!slices.Contains(info.Settings, debug.BuildSetting{Key: "-buildmode", Value: "exe"}) ||
		!slices.Contains(info.Settings, debug.BuildSetting{Key: "CGO_ENABLED", Value: "0"})
}
