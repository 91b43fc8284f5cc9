// Package memlimit holds a container to its memory limit where no cgroup can,
// by looking at its use from time to time.
package memlimit

import (
	"context"
	"time"
)

// The wait between looks is fast while a container is young or nears its limit,
// and slow otherwise.
const (
	fast = 100 * time.Millisecond
	slow = time.Second

	youth = 3 * time.Second
)

// Meter tells the memory of a container that the kernel could not take back
// without swap: anonymous and shared, but not the cache of files.
type Meter interface {
	// HeldAtMost is cheap, and may count a shared page for each process.
	HeldAtMost() uint64
	// Held counts each page once, and walks the page tables to do so.
	Held() uint64
}

// Watch returns true when the container has passed its limit, and false when
// ctx ends. The limit may change meanwhile; 0 is none.
func Watch(ctx context.Context, m Meter, limit func() uint64) bool {
	began := time.Now()
	var last uint64
	for wait := fast; ; {
		select {
		case <-ctx.Done():
			return false
		case <-time.After(wait):
		}
		allowed := limit()
		if allowed == 0 {
			wait = slow
			continue
		}
		held := m.HeldAtMost()
		if held > allowed {
			// Processes are read one by one, so a page can count twice while
			// those that share it end. It takes two passes to be sure.
			if held = m.Held(); held > allowed && m.Held() > allowed {
				return true
			}
		}
		if wait = nextWait(wait, last, held, allowed); time.Since(began) < youth {
			wait = fast
		}
		last = held
	}
}

// nextWait hurries if, at the rate of the last wait, the limit is a few slow
// waits away.
func nextWait(waited time.Duration, last, held, limit uint64) time.Duration {
	if held > last && float64(held)+float64(held-last)*float64(3*slow)/float64(waited) > float64(limit) {
		return fast
	}
	return min(2*waited, slow)
}
