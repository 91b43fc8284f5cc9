package idle

import (
	"errors"
	"io/fs"
	"os"
	"runtime"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/sys/threads"
)

// setTimerSlack sets the slack of every thread. It goes through /proc, because
// syscall.AllThreadsSyscall stops the whole process for as long as one thread waits
// for a disk. That needs CAP_SYS_NICE, which counts in a user namespace from Linux 5.0.
// Without it nothing changes, which costs only the saving.
func setTimerSlack(slack time.Duration) {
	// A thread may always change its own slack, so this one comes last.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	own := unix.Gettid()
	if threads.Each(os.Getpid(), func(tid int) error {
		if tid == own {
			return nil
		}
		err := os.WriteFile("/proc/"+strconv.Itoa(tid)+"/timerslack_ns", strconv.AppendInt(nil, int64(slack), 10), 0)
		if errors.Is(err, fs.ErrPermission) {
			return err
		}
		return nil // It may have ended.
	}) == nil {
		_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(slack), 0, 0, 0)
	}
}
