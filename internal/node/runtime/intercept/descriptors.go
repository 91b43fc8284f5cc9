package intercept

import (
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"

	"kelp/internal/node/runtime/tracer"
)

// Take returns a copy of one of the calling process's descriptors.
func (c Call) Take(fd int) (int, error) {
	// Before Linux 6.9, only the first thread of a process has a pidfd.
	const ofThread = unix.O_EXCL
	process, err := unix.PidfdOpen(c.Thread, ofThread)
	if err != nil {
		process, err = unix.PidfdOpen(int(tracer.Status(c.Thread, "Tgid", 10)), 0)
	}
	if err != nil {
		return 0, err
	}
	defer unix.Close(process)
	if !c.Waits() {
		return 0, unix.ESRCH
	}
	return unix.PidfdGetfd(process, fd, 0)
}

// Give opens f in the calling process, and returns its descriptor there.
func (c Call) Give(f *os.File) (int, error) {
	return c.add(addition{source: uint32(f.Fd()), openFlags: unix.O_CLOEXEC})
}

// Replace puts the file of fd in the place of the calling process's descriptor target.
func (c Call) Replace(target, fd int) error {
	flags := tracer.OpenFlags(c.Thread, target) & unix.O_CLOEXEC
	_, err := c.add(addition{flags: unix.SECCOMP_ADDFD_FLAG_SETFD, source: uint32(fd), target: uint32(target), openFlags: uint32(flags)})
	return err
}

// Return opens the file of fd in the calling process, and ends the call with its descriptor there. Any other answer then has no effect.
func (c Call) Return(fd int, closeOnExec bool) error {
	a := addition{flags: unix.SECCOMP_ADDFD_FLAG_SEND, source: uint32(fd)}
	if closeOnExec {
		a.openFlags = unix.O_CLOEXEC
	}
	// If a signal interrupted this request, the kernel would end the call with the descriptor 0.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var all, before unix.Sigset_t
	all.Val[0] = ^uint64(0)
	if err := unix.PthreadSigmask(unix.SIG_BLOCK, &all, &before); err != nil {
		return err
	}
	defer func() { _ = unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil) }()
	_, err := c.add(a)
	return err
}

// addition is struct seccomp_notif_addfd.
type addition struct {
	id                               uint64
	flags, source, target, openFlags uint32
}

func (c Call) add(a addition) (int, error) {
	a.id = c.id
	return c.filter.ioctl(unix.SECCOMP_IOCTL_NOTIF_ADDFD, unsafe.Pointer(&a))
}
