package supervise

import (
	"os"
	"strconv"
	"syscall"
)

// CloseInheritedOnExec keeps the descriptors that the user's shell left open from this process's children.
func CloseInheritedOnExec() {
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		if fd, err := strconv.Atoi(entry.Name()); err == nil && fd > 2 {
			syscall.CloseOnExec(fd)
		}
	}
}
