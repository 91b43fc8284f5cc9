package poll

import (
	"runtime"
	"time"
)

const (
	// wakeTime is about what an event saves if it finds the thread awake.
	wakeTime = 10 * time.Microsecond
	// trialTime is what each wait of a quick exchange may lose to spinning in vain.
	trialTime = 500 * time.Nanosecond
	// The balance stays within these, so that it soon follows a change in the traffic.
	maxCredit = time.Millisecond
	maxDebt   = 5 * time.Millisecond
	// streamDebt has 64 waits pass without spinning.
	streamDebt = 64 * trialTime
)

// Spinner spares a thread its sleep during a quick exchange, where waking a core can
// take longer than the work does. It spins only while events follow each other closely,
// and only while that has saved more time than it has lost. So it costs nothing with
// sparse traffic, and little with a distant peer or on a machine that has no core to
// spare. It is for one goroutine at a time.
type Spinner struct {
	// Limit is the longest that it stays awake for an event. The waits of a quick
	// exchange begin within twice that of each other.
	Limit time.Duration

	last    time.Time
	balance time.Duration
}

// Spin is called before a wait. It reports whether ready became true meanwhile. It does not
// yield the core, which on a busy host would lose a whole time slice.
func (s *Spinner) Spin(ready func() bool) bool {
	began := time.Now()
	if runtime.NumCPU() == 1 || !s.worthwhile(began) {
		return false
	}
	for first := true; ; first = false {
		found := ready()
		if found && first {
			return true // No wait would have slept.
		}
		if took := time.Since(began); found || took > s.Limit {
			s.settle(took)
			return found
		}
	}
}

// Streaming says that part of a stream has passed. A stream's speed depends on the
// CPU time that it is left, and not on wake-ups.
func (s *Spinner) Streaming() { s.balance = min(s.balance, -streamDebt) }

func (s *Spinner) worthwhile(now time.Time) bool {
	gap := now.Sub(s.last)
	if s.last = now; gap > 2*s.Limit {
		return false
	}
	s.balance = min(s.balance+trialTime, maxCredit)
	return s.balance > 0
}

func (s *Spinner) settle(took time.Duration) {
	if took <= s.Limit {
		s.balance += wakeTime
	} else {
		s.balance = max(s.balance-took, -maxDebt)
	}
}
