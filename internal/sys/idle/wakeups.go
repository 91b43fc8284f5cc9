package idle

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// wakeupPeriod bounds how long a process that has become busy stays idle without a call of Wake.
	wakeupPeriod = 250 * time.Millisecond
	// A process is idle once it has had idlePeriods in a row with no call of Wake, at
	// most idleBytes allocated, and at most idleCPU used.
	idlePeriods, idleBytes, idleCPU = 8, 1 << 20, wakeupPeriod / 2
)

// LongSlack is as long as the shortest of Kubernetes' periods, so that it halves even those wake-ups.
const LongSlack = 100 * time.Millisecond

// WakeupOptions say what a process gives up while it is idle.
type WakeupOptions struct {
	// OneCore keeps Go from waking a second thread to look for work. Together with
	// TimerSlack, a goroutine that blocks or computes can hold up the others for that long.
	OneCore bool
	// TimerSlack is how late timers may fire, so that the kernel can fire many at
	// once. Children inherit it, so it is not for a process that starts pods.
	TimerSlack time.Duration
}

// work has the news from Wake. Like the settings that it undoes, it is the whole process's.
var work = struct {
	began atomic.Bool
	wake  chan struct{}
}{wake: make(chan struct{}, 1)}

// Wake says that work begins, so that it does not wait for late timers or for a core.
// It is cheap, and does not block.
func Wake() {
	if !work.began.Swap(true) {
		select {
		case work.wake <- struct{}{}:
		default:
		}
	}
}

// ReduceWakeups applies the options whenever the process is idle, until ctx ends. Input
// is still handled at once. Kubernetes has hundreds of timers a second, and waking for
// each costs more than its work.
func ReduceWakeups(ctx context.Context, o WakeupOptions) {
	usualSlack, err := unix.PrctlRetInt(unix.PR_GET_TIMERSLACK, 0, 0, 0, 0)
	if err != nil {
		return
	}
	var p wakeupPolicy
	var m meter
	for tick := time.Tick(wakeupPeriod); ; {
		wasIdle := p.idle()
		select {
		case <-ctx.Done():
			return
		case <-work.wake:
			p = wakeupPolicy{}
		case <-tick:
			work.began.Store(false)
			p.observe(m.read())
		}
		switch {
		case p.idle() && !wasIdle:
			o.apply(func() { runtime.GOMAXPROCS(1) }, o.TimerSlack)
		case wasIdle && !p.idle():
			o.apply(runtime.SetDefaultGOMAXPROCS, time.Duration(usualSlack))
		}
	}
}

func (o WakeupOptions) apply(setCores func(), slack time.Duration) {
	if o.TimerSlack != 0 {
		setTimerSlack(slack)
	}
	if o.OneCore {
		setCores()
	}
}

// wakeupPolicy counts the periods in a row in which the process did little.
type wakeupPolicy struct {
	periods int
	// allocated is set if the last period allocated more than idleBytes.
	allocated bool
}

func (p *wakeupPolicy) observe(r reading) {
	// Routine work, such as the controllers' discovery, is over within one period.
	excused := p.idle() && !p.allocated
	p.allocated = r.recent > idleBytes
	if p.periods++; p.allocated && !excused || r.cpu > idleCPU {
		p.periods = 0
	}
}

func (p *wakeupPolicy) idle() bool { return p.periods >= idlePeriods }
