// Storm has a signal handler without SA_RESTART, as Python's and the shells' are.
//
//	storm calls [PROGRAM ARGS]   checks the calls about IDs under a fast timer, and starts PROGRAM as user 33
//	storm debug                  traces a child, as a debugger does
//	storm crash                  ends with a fault
package main

import (
	"fmt"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"
	"unsafe"
)

// The main thread is the one that gets a process's signals.
func init() { runtime.LockOSThread() }

func main() {
	signal.Notify(make(chan os.Signal, 1), syscall.SIGWINCH)
	var action [4]uint64
	sigaction(syscall.SIGWINCH, nil, &action)
	action[1] &^= 0x10000000
	sigaction(syscall.SIGWINCH, &action, nil)

	switch os.Args[1] {
	case "calls":
		startTimer()
		for range 2000 {
			checkCalls()
			sigaction(syscall.SIGWINCH, &action, nil)
		}
		// The signals must still come, and interrupt what they should.
		want("nanosleep", syscall.Nanosleep(&syscall.Timespec{Sec: 30}, nil), error(syscall.EINTR))
		if len(os.Args) > 2 {
			want("setuid", call(syscall.SYS_SETUID, 33), 0)
			log.Fatal(syscall.Exec(os.Args[2], os.Args[2:], nil))
		}
	case "debug":
		child := exec.Command("/bin/true")
		child.SysProcAttr = &syscall.SysProcAttr{Ptrace: true}
		want("start", child.Start(), nil)
		var status syscall.WaitStatus
		_, err := syscall.Wait4(child.Process.Pid, &status, 0, nil)
		want("wait", err, nil)
		want("continue", syscall.PtraceCont(child.Process.Pid, 0), nil)
		want("end", child.Wait(), nil)
	case "crash":
		sigaction(syscall.SIGSEGV, &[4]uint64{}, nil)
		*(*int)(nil) = 0
	}
	fmt.Println("all right")
}

var uid = os.Getuid()

func checkCalls() {
	want("getuid", call(syscall.SYS_GETUID, 0), uid)
	_, err := syscall.Getgroups()
	want("getgroups", err, nil)
	want("execve", syscall.Exec("/none", []string{"none"}, nil), error(syscall.ENOENT))
	want("setuid", call(syscall.SYS_SETUID, uid), 0)
	if uid == 0 {
		want("setfsuid", call(syscall.SYS_SETFSUID, 33), 0)
		want("setfsuid", call(syscall.SYS_SETFSUID, 0), 33)
	}
}

func call(number uintptr, arg int) int {
	result, _, _ := syscall.RawSyscall(number, uintptr(arg), 0, 0)
	return int(result)
}

func sigaction(s syscall.Signal, action, old *[4]uint64) {
	_, _, errno := syscall.RawSyscall6(syscall.SYS_RT_SIGACTION, uintptr(s), uintptr(unsafe.Pointer(action)), uintptr(unsafe.Pointer(old)), 8, 0, 0)
	want("sigaction", errno, 0)
}

// startTimer sends SIGWINCH every half millisecond, until the next program starts.
func startTimer() {
	const monotonic, period = 1, 500_000
	event, times := [16]int32{2: int32(syscall.SIGWINCH)}, [4]int64{1: period, 3: period}
	var id int32
	_, _, errno := syscall.RawSyscall(syscall.SYS_TIMER_CREATE, monotonic, uintptr(unsafe.Pointer(&event)), uintptr(unsafe.Pointer(&id)))
	want("timer_create", errno, 0)
	_, _, errno = syscall.RawSyscall6(syscall.SYS_TIMER_SETTIME, uintptr(id), 0, uintptr(unsafe.Pointer(&times)), 0, 0, 0)
	want("timer_settime", errno, 0)
}

func want[T comparable](what string, got, right T) {
	if got != right {
		log.Fatalf("%s gave %v, want %v", what, got, right)
	}
}
