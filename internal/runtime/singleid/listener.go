package singleid

import (
	"errors"
	"io"
	"os"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// listener is the supervisor's end of a filter; see seccomp_unotify(2).
type listener struct{ *os.File }

// call is a system call that waits for an answer: struct seccomp_notif.
type call struct {
	id     uint64
	thread uint32
	_      uint32
	number int32
	arch   uint32
	_      uint64
	args   [6]uint64
}

// answer is struct seccomp_notif_resp, but for the call's ID.
type answer struct {
	value int64
	errno int32
	flags uint32
}

// proceed leaves a call to the kernel.
var proceed = answer{flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE}

// result is a return value, or a negative error number.
func result(value int64) answer {
	if value < 0 {
		return answer{errno: int32(value)}
	}
	return answer{value: value}
}

// outcome is 0, or err as an error number.
func outcome(err error) answer {
	if err == nil {
		return answer{}
	}
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return result(failure(errno))
	}
	return result(failure(unix.EIO))
}

func (l listener) ioctl(request uintptr, arg unsafe.Pointer) (int, error) {
	for {
		n, _, errno := unix.Syscall(unix.SYS_IOCTL, l.Fd(), request, uintptr(arg))
		if errno == 0 {
			return int(n), nil
		} else if errno != unix.EINTR {
			return 0, errno
		}
	}
}

// preferSameCPU makes a round trip several times faster, from Linux 6.6 on.
func (l listener) preferSameCPU() {
	_ = unix.IoctlSetInt(int(l.Fd()), unix.SECCOMP_IOCTL_NOTIF_SET_FLAGS, unix.SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)
}

// next waits for a call. It returns io.EOF when no process has the filter.
func (l listener) next() (call, error) {
	for {
		fds := []unix.PollFd{{Fd: int32(l.Fd()), Events: unix.POLLIN}}
		if _, err := unix.Poll(fds, -1); errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return call{}, err
		}
		if fds[0].Revents&unix.POLLHUP != 0 {
			return call{}, io.EOF
		}
		if fds[0].Revents&unix.POLLIN == 0 {
			continue // The kernel reports an interrupted poll as POLLERR.
		}
		var c call
		// ENOENT means that a signal took the call back.
		if _, err := l.ioctl(unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(&c)); !errors.Is(err, unix.ENOENT) {
			return c, err
		}
	}
}

// reply fails only if the call no longer waits.
func (l listener) reply(id uint64, a answer) error {
	_, err := l.ioctl(unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&struct {
		id uint64
		answer
	}{id, a}))
	return err
}

// waits reports whether the call still waits, and so whether its thread's ID
// has meant that thread all along.
func (l listener) waits(c call) bool {
	_, err := l.ioctl(unix.SECCOMP_IOCTL_NOTIF_ID_VALID, unsafe.Pointer(&c.id))
	return err == nil
}

// give opens f in the calling process, and returns its descriptor there.
func (l listener) give(c call, f *os.File) (int, error) {
	return l.ioctl(unix.SECCOMP_IOCTL_NOTIF_ADDFD, unsafe.Pointer(&struct {
		id                               uint64
		flags, source, target, openFlags uint32
	}{id: c.id, source: uint32(f.Fd()), openFlags: unix.O_CLOEXEC}))
}

// transfer copies data to or from an address of the calling process.
func (l listener) transfer(c call, address uint64, data []byte, move func(*os.File, []byte, int64) (int, error)) error {
	memory, err := os.OpenFile(procPath(int(c.thread), "mem"), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer memory.Close()
	if !l.waits(c) {
		return unix.ESRCH
	}
	if _, err := move(memory, data, int64(address)); err != nil {
		return unix.EFAULT
	}
	return nil
}

func (l listener) read(c call, address uint64, data []byte) error {
	return l.transfer(c, address, data, (*os.File).ReadAt)
}

func (l listener) write(c call, address uint64, data []byte) error {
	return l.transfer(c, address, data, (*os.File).WriteAt)
}

func procPath(pid int, name string) string { return "/proc/" + strconv.Itoa(pid) + "/" + name }
