// Package netns runs code in network namespaces. A namespace belongs to a
// thread, and a process in a user namespace can never bring a thread back to
// the host's, so such a thread is given to one goroutine and ends with it.
package netns

import (
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// Go runs f on a thread that nothing else will use again.
func Go(f func()) {
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			f()
			return
		}
		// The main thread stands for the process in /proc, and cannot end. While
		// it is held here, the next goroutine has to take another.
		defer runtime.UnlockOSThread()
		taken := make(chan struct{})
		Go(func() {
			close(taken)
			f()
		})
		<-taken
	}()
}

// Enter moves the calling thread, which must come from Go, into ns.
func Enter(ns *os.File) error {
	if err := unix.Setns(int(ns.Fd()), unix.CLONE_NEWNET); err != nil {
		return fmt.Errorf("enter a network namespace: %w", err)
	}
	return nil
}

// Do runs f in the namespace at path. Sockets that f makes stay there.
func Do(path string, f func() error) error {
	ns, err := os.Open(path)
	if err != nil {
		return err
	}
	defer ns.Close()
	thread, err := Join(ns)
	if err != nil {
		return err
	}
	defer thread.Close()
	return thread.Do(f)
}

// Thread is a thread that stays in one namespace.
type Thread struct {
	ns   *os.File
	id   int
	work chan func()
}

// New makes a namespace, and a thread in it.
func New() (*Thread, error) {
	return start(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("make a network namespace: %w", err)
		}
		return nil
	})
}

// Join makes a thread in ns.
func Join(ns *os.File) (*Thread, error) {
	return start(func() error { return Enter(ns) })
}

func start(enter func() error) (*Thread, error) {
	t := &Thread{work: make(chan func())}
	entered := make(chan error)
	Go(func() {
		err := enter()
		if err == nil {
			t.id = unix.Gettid()
			t.ns, err = os.Open("/proc/thread-self/ns/net")
		}
		entered <- err
		if err != nil {
			return
		}
		for f := range t.work {
			f()
		}
	})
	if err := <-entered; err != nil {
		return nil, err
	}
	return t, nil
}

// Do runs f on the thread. Sockets that f makes stay in the namespace.
func (t *Thread) Do(f func() error) error {
	done := make(chan error, 1)
	t.work <- func() { done <- f() }
	return <-done
}

// Namespace is the namespace, open until Close.
func (t *Thread) Namespace() *os.File { return t.ns }

// ID is the thread's ID, by which another program finds the namespace in /proc.
func (t *Thread) ID() int { return t.id }

// Close ends the thread. No call of Do may follow.
func (t *Thread) Close() {
	close(t.work)
	t.ns.Close()
}
