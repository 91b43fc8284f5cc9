// Package idle lowers what a long-lived process costs while it has little to do:
// it returns unused memory to the kernel, and wakes less often. Go's defaults
// suit a busy server, and not a cluster that mostly idles on someone's laptop.
// The measure of activity is how fast the process allocates.
package idle

import (
	"context"
	"runtime/metrics"
	"time"
)

// heap is one reading of the Go heap, in bytes.
type heap struct {
	// recent is what the process has allocated since the reading before.
	recent uint64
	// live is what the last collection found in use.
	live uint64
}

// watchHeap calls observe once a period, until ctx ends.
func watchHeap(ctx context.Context, period time.Duration, observe func(heap)) {
	tick := time.NewTicker(period)
	defer tick.Stop()
	samples := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}, {Name: "/gc/heap/live:bytes"}}
	var before uint64
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
			metrics.Read(samples)
			allocated := samples[0].Value.Uint64()
			observe(heap{recent: allocated - before, live: samples[1].Value.Uint64()})
			before = allocated
		}
	}
}
