package idle

import (
	"errors"
	"io/fs"
	"os"
	"runtime"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// setTimerSlack sets the slack of every thread. It goes through /proc, because
// syscall.AllThreadsSyscall stops the whole process for as long as one thread waits
// for a disk. That needs CAP_SYS_NICE, which counts in a user namespace from Linux 5.0.
// Without it nothing changes, which costs only the saving.
func setTimerSlack(slack time.Duration) {
	// A thread may always change its own slack, so this one comes last.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	done := map[string]bool{strconv.Itoa(unix.Gettid()): true}
	// A thread that starts meanwhile may inherit the old slack.
	for more := true; more; {
		more = false
		threads, err := os.ReadDir("/proc/self/task")
		if err != nil {
			return
		}
		for _, thread := range threads {
			if id := thread.Name(); !done[id] {
				done[id], more = true, true
				if err := os.WriteFile("/proc/"+id+"/timerslack_ns", strconv.AppendInt(nil, int64(slack), 10), 0); errors.Is(err, fs.ErrPermission) {
					return
				}
			}
		}
	}
	_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(slack), 0, 0, 0)
}
