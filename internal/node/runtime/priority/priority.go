// Package priority keeps pods and builds behind the node's own processes in the
// queue for a CPU. A user may not raise the control plane, so the others are lowered.
package priority

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/sys/threads"
)

const (
	// step is added to the node's nice value, and leaves a thread a tenth of its weight.
	// The lowest value would stall a pod for as long as the user compiles something.
	step    = 10
	maxNice = 19
	// slice is longer than the kernel's, which is 3 ms at most. Since Linux 6.12 a thread
	// that wakes takes the CPU at once from one with a longer slice, whatever their groups.
	slice = 5 * time.Millisecond
)

// Lower lowers a process, and so all that it starts from now on. It takes away the
// limits under which they could rise again.
func Lower(pid int) error {
	node, err := unix.SchedGetAttr(1, 0)
	if err == nil {
		err = lower(pid, min(node.Nice+step, maxNice))
	}
	if err != nil {
		return fmt.Errorf("lower the priority of process %d: %w", pid, err)
	}
	return nil
}

func lower(pid int, nice int32) error {
	for _, resource := range []int{unix.RLIMIT_NICE, unix.RLIMIT_RTPRIO} {
		if err := unix.Prlimit(pid, resource, &unix.Rlimit{}, nil); err != nil {
			return os.NewSyscallError("prlimit", err)
		}
	}
	return threads.Each(pid, func(tid int) error {
		if err := lowerThread(tid, nice); !errors.Is(err, unix.ESRCH) {
			return err
		}
		return nil
	})
}

func lowerThread(tid int, nice int32) error {
	now, err := unix.SchedGetAttr(tid, 0)
	if err != nil {
		return os.NewSyscallError("sched_getattr", err)
	}
	want := unix.SchedAttr{Policy: unix.SCHED_NORMAL, Nice: max(nice, now.Nice), Runtime: uint64(slice)}
	if now.Policy == unix.SCHED_BATCH || now.Policy == unix.SCHED_IDLE {
		want.Policy = now.Policy
	}
	return os.NewSyscallError("sched_setattr", unix.SchedSetAttr(tid, &want, 0))
}
