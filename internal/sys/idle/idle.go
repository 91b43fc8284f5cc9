// Package idle lowers what a long-lived process costs while it has little to do:
// it returns unused memory to the kernel, and wakes less often. Go's defaults
// suit a busy server, and not a cluster that mostly idles on someone's laptop.
// The measure of activity is mainly how fast the process allocates.
package idle

import (
	"runtime/metrics"
	"time"

	"golang.org/x/sys/unix"
)

// A reading says what the process has done since the reading before.
type reading struct {
	// recent is the bytes that it has allocated.
	recent uint64
	// live is the bytes that the last collection found in use.
	live uint64
	cpu  time.Duration
}

// A meter has the process's totals at its last reading.
type meter struct {
	allocated uint64
	cpu       time.Duration
}

func (m *meter) read() reading {
	samples := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}, {Name: "/gc/heap/live:bytes"}}
	metrics.Read(samples)
	var usage unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_SELF, &usage)
	before := *m
	*m = meter{allocated: samples[0].Value.Uint64(), cpu: time.Duration(usage.Utime.Nano() + usage.Stime.Nano())}
	return reading{recent: m.allocated - before.allocated, live: samples[1].Value.Uint64(), cpu: m.cpu - before.cpu}
}
