// Package trim gives back the memory that a long-lived process no longer uses,
// whenever it falls quiet. Go by itself keeps twice its live heap in hand, which
// suits a busy server and not a cluster that mostly idles on someone's laptop.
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
	period = 5 * time.Second
	// quietBytes is the most that a quiet process allocates in a period.
	quietBytes = 4 << 20
	// worthBytes is the least garbage that is worth a collection.
	worthBytes = 16 << 20
)

// Run trims this process until ctx ends.
func Run(ctx context.Context) {
	tick := time.NewTicker(period)
	defer tick.Stop()
	var p policy
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
		heap := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}, {Name: "/gc/heap/live:bytes"}}
		metrics.Read(heap)
		first := !p.trimmed
		if !p.due(heap[0].Value.Uint64(), heap[1].Value.Uint64()) {
			continue
		}
		debug.FreeOSMemory()
		if first {
			unmapProgram()
		}
	}
}

// policy decides when to trim, from the bytes allocated so far.
type policy struct {
	trimmed            bool
	lastLook, lastTrim uint64
}

// due is called once a period. A collection costs in proportion to the live
// heap, so a larger one waits for more garbage.
func (p *policy) due(allocated, live uint64) bool {
	quiet := allocated-p.lastLook <= quietBytes
	p.lastLook = allocated
	if !quiet || (p.trimmed && allocated-p.lastTrim < max(worthBytes, live/4)) {
		return false
	}
	p.trimmed, p.lastTrim = true, allocated
	return true
}

// unmapProgram lets go of the program's code and constants, most of which only
// the start needed. They stay in the page cache until the host wants the room,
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
