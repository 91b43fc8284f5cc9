package tracer

import (
	"os"
	"os/signal"

	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	"golang.org/x/sys/unix"
)

// ReapChildren has containerd's reaper report the exit of every child from now on. A process
// that has a Tracer must call it, and wait for its other children through that reaper too.
func ReapChildren() {
	children := make(chan os.Signal, 1)
	signal.Notify(children, unix.SIGCHLD)
	go func() {
		for range children {
			_ = reaper.Reap() // The next signal tries again.
		}
	}()
}
