package idmap

import (
	"errors"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/idblock"
)

// CreateAs calls create with the caller's privileges, on a thread whose new files
// belong to the root of b.
func CreateAs(b idblock.Block, create func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // The thread ends with this goroutine.
		header, caps := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
		// A change of the user drops the capabilities that concern files.
		err := errors.Join(unix.Capget(&header, &caps[0]), unix.Setfsgid(int(b.GID)), unix.Setfsuid(int(b.UID)), unix.Capset(&header, &caps[0]))
		if err != nil {
			done <- os.NewSyscallError("take the pod's IDs", err)
			return
		}
		done <- create()
	}()
	return <-done
}
