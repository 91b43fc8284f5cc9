package idle

import (
	"context"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// wakeupPeriod bounds how long a process that has become busy stays on one core.
	wakeupPeriod = 250 * time.Millisecond
	// A process is idle once it has allocated at most idleBytes in each of idlePeriods.
	idleBytes, idlePeriods = 1 << 20, 8
	// idleTimerSlack is how late an idle process's timers may fire.
	idleTimerSlack = 20 * time.Millisecond
)

// ReduceWakeups runs the process on one core while it is idle, and lets the kernel
// fire its timers in batches, until ctx ends. Input still wakes it at once. An idle
// control plane has hundreds of timers a second, and waking for each costs more
// than its work. Children would inherit the timer slack, so this is not for a
// process that starts any.
func ReduceWakeups(ctx context.Context) {
	usualSlack, err := unix.PrctlRetInt(unix.PR_GET_TIMERSLACK, 0, 0, 0, 0)
	if err != nil {
		return
	}
	var p wakeupPolicy
	watchHeap(ctx, wakeupPeriod, func(h heap) {
		wasIdle := p.idle()
		switch p.observe(h); {
		case p.idle() && !wasIdle:
			runtime.GOMAXPROCS(1)
			setTimerSlack(uintptr(idleTimerSlack))
		case wasIdle && !p.idle():
			setTimerSlack(uintptr(usualSlack))
			runtime.SetDefaultGOMAXPROCS()
		}
	})
}

// wakeupPolicy counts the periods in a row in which the process allocated little.
type wakeupPolicy struct{ periods int }

func (p *wakeupPolicy) observe(h heap) {
	if p.periods++; h.recent > idleBytes {
		p.periods = 0
	}
}

func (p *wakeupPolicy) idle() bool { return p.periods >= idlePeriods }

// setTimerSlack does nothing in a program with cgo, which costs only the saving.
func setTimerSlack(nanoseconds uintptr) {
	_, _, _ = syscall.AllThreadsSyscall(unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, nanoseconds, 0)
}
