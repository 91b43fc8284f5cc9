package intercept

import (
	"bytes"
	"errors"
	"io"
	"os"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Call is a system call that waits for an answer.
type Call struct {
	Thread int
	// Number is that of the native call, such as unix.SYS_SETUID.
	Number int
	Args   [6]uint64
	// ByRuntime is set until the first execve: the caller is still runc.
	ByRuntime bool

	filter filter
	id     uint64
}

// Waits reports whether the call still waits, and so whether its thread's ID
// has meant that thread all along.
func (c Call) Waits() bool {
	_, err := c.filter.ioctl(unix.SECCOMP_IOCTL_NOTIF_ID_VALID, unsafe.Pointer(&c.id))
	return err == nil
}

// Read copies data from an address of the calling process.
func (c Call) Read(address uint64, data []byte) error {
	return c.transfer(address, data, (*os.File).ReadAt)
}

// ReadText reads a path or a name, which ends with a NUL byte.
func (c Call) ReadText(address uint64) (text string, _ error) {
	err := c.transfer(address, make([]byte, unix.PathMax), func(memory *os.File, data []byte, address int64) (int, error) {
		// The memory may end soon after the text.
		n, _ := unix.Pread(int(memory.Fd()), data, address)
		end := bytes.IndexByte(data[:max(n, 0)], 0)
		if end < 0 {
			return 0, unix.EFAULT
		}
		text = string(data[:end])
		return end, nil
	})
	return text, err
}

// Write copies data to an address of the calling process.
func (c Call) Write(address uint64, data []byte) error {
	return c.transfer(address, data, (*os.File).WriteAt)
}

func (c Call) transfer(address uint64, data []byte, move func(*os.File, []byte, int64) (int, error)) error {
	// Not os.OpenFile, which makes several more calls to see whether it can poll the file.
	fd, err := unix.Open("/proc/"+strconv.Itoa(c.Thread)+"/mem", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	memory := os.NewFile(uintptr(fd), "memory")
	defer memory.Close()
	if !c.Waits() {
		return unix.ESRCH
	}
	if _, err := move(memory, data, int64(address)); err != nil {
		return unix.EFAULT
	}
	return nil
}

// Answer is a feature's verdict on a call. The zero Answer leaves the call to
// the next feature, and in the end to the kernel.
type Answer struct {
	taken bool
	value int64
	later func() Answer
	undo  func()
}

// Result ends a call with a return value, or with a negative error number.
func Result(value int64) Answer { return Answer{taken: true, value: value} }

// Outcome ends a call with 0, or with err as an error number.
func Outcome(err error) Answer {
	if err == nil {
		return Result(0)
	}
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return Result(-int64(errno))
	}
	return Result(-int64(unix.EIO))
}

// Later answers with what wait returns. Other calls are served meanwhile.
func Later(wait func() Answer) Answer { return Answer{later: wait} }

// OrUndo calls undo if a signal takes the call back before it has the answer.
// The caller then makes the same call again.
func (a Answer) OrUndo(undo func()) Answer {
	a.undo = undo
	return a
}

// filter is the supervisor's end of a seccomp filter; see seccomp_unotify(2).
type filter struct{ *os.File }

// notice is struct seccomp_notif.
type notice struct {
	id     uint64
	thread uint32
	_      uint32
	number int32
	arch   uint32
	_      uint64
	args   [6]uint64
}

func (f filter) ioctl(request uintptr, arg unsafe.Pointer) (int, error) {
	for {
		n, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), request, uintptr(arg))
		if errno == 0 {
			return int(n), nil
		} else if errno != unix.EINTR {
			return 0, errno
		}
	}
}

// preferSameCPU makes a round trip several times faster, from Linux 6.6 on.
func (f filter) preferSameCPU() {
	_ = unix.IoctlSetInt(int(f.Fd()), unix.SECCOMP_IOCTL_NOTIF_SET_FLAGS, unix.SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)
}

// next waits for a call. It returns io.EOF when no process has the filter.
func (f filter) next() (Call, error) {
	for {
		fds := []unix.PollFd{{Fd: int32(f.Fd()), Events: unix.POLLIN}}
		if _, err := unix.Poll(fds, -1); errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return Call{}, err
		}
		if fds[0].Revents&unix.POLLHUP != 0 {
			return Call{}, io.EOF
		}
		if fds[0].Revents&unix.POLLIN == 0 {
			continue // The kernel reports an interrupted poll as POLLERR.
		}
		var n notice
		// ENOENT means that a signal took the call back.
		if _, err := f.ioctl(unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(&n)); !errors.Is(err, unix.ENOENT) {
			return Call{Thread: int(n.thread), Number: nativeNumber(n), Args: n.args, filter: f, id: n.id}, err
		}
	}
}

func (c Call) reply(a Answer) {
	response := struct { // struct seccomp_notif_resp
		id    uint64
		value int64
		errno int32
		flags uint32
	}{id: c.id, value: max(a.value, 0), errno: int32(min(a.value, 0))}
	if !a.taken {
		response.flags = unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE
	}
	// This fails only if the call no longer waits.
	if _, err := c.filter.ioctl(unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&response)); err != nil && a.undo != nil {
		a.undo()
	}
}
