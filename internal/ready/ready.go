// Package ready lets a supervised process tell its supervisor that it can
// serve. The supervisor passes a pipe and names it in the environment.
package ready

import (
	"os"
	"strconv"
	"sync"
	"syscall"
)

// Env names the variable that holds the pipe's descriptor.
const Env = "KELP_READY_FD"

// Claim takes the supervisor's pipe, so that no child inherits it, and returns
// the function that reports readiness. Call it before starting any process.
// Without a supervisor the function does nothing.
func Claim() (notify func()) {
	fd, err := strconv.Atoi(os.Getenv(Env))
	if err != nil {
		return func() {}
	}
	_ = os.Unsetenv(Env)
	syscall.CloseOnExec(fd)
	pipe := os.NewFile(uintptr(fd), "ready")
	return sync.OnceFunc(func() {
		// A supervisor that has stopped listening needs no answer.
		_, _ = pipe.Write([]byte{1})
		_ = pipe.Close()
	})
}
