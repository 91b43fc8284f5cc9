package trim

import (
	"context"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// dozePeriod bounds how long a busy process stays on one core.
	dozePeriod = 250 * time.Millisecond
	// wakeBytes is the most that a dozing process allocates in a dozePeriod.
	wakeBytes = 1 << 20
	// dozeSlack is how late a dozing process's timers may be.
	dozeSlack = 20 * time.Millisecond
)

// Doze cuts this process's wake-ups while it is quiet, until ctx ends: it runs on
// one core, and lets the kernel fire its timers in batches. Input still wakes it
// at once. An idle control plane has hundreds of timers a second, and waking for
// each costs more than its work. Children would inherit the slack, so this is
// not for a process that starts any.
func Doze(ctx context.Context) {
	usualSlack, err := unix.PrctlRetInt(unix.PR_GET_TIMERSLACK, 0, 0, 0, 0)
	if err != nil {
		return
	}
	var d dozer
	every(ctx, dozePeriod, func(allocated, _ uint64) {
		was := d.dozing()
		switch d.look(allocated); {
		case d.dozing() && !was:
			runtime.GOMAXPROCS(1)
			setTimerSlack(uintptr(dozeSlack))
		case was && !d.dozing():
			setTimerSlack(uintptr(usualSlack))
			runtime.SetDefaultGOMAXPROCS()
		}
	})
}

// dozer decides when to doze, from the bytes allocated so far.
type dozer struct {
	lastLook uint64
	quiet    time.Duration
}

// look is called once a dozePeriod.
func (d *dozer) look(allocated uint64) {
	if d.quiet += dozePeriod; allocated-d.lastLook > wakeBytes {
		d.quiet = 0
	}
	d.lastLook = allocated
}

func (d *dozer) dozing() bool { return d.quiet >= 2*time.Second }

// setTimerSlack does nothing in a program with cgo, which costs only the saving.
func setTimerSlack(nanoseconds uintptr) {
	_, _, _ = syscall.AllThreadsSyscall(unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, nanoseconds, 0)
}
