package testhost

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

const systemPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// A holder is a shell that keeps namespaces alive until its input ends, which
// it does when this process dies, however it dies.
type holder struct {
	pid  int
	stop func() error

	mu    sync.RWMutex
	pidfd int // -1 once stopped
}

// startHolder runs script in new namespaces and waits for its first output.
// The script keeps the slot's lock, so that the slot is not reused under it.
func startHolder(namespaces uintptr, lock *os.File, script string, args ...string) (*holder, error) {
	h := &holder{}
	var stderr bytes.Buffer
	cmd := exec.Command("/bin/sh", append([]string{"-ec", script, "testhost"}, args...)...)
	cmd.Dir, cmd.Env, cmd.Stderr = "/", []string{"PATH=" + systemPath}, &stderr
	cmd.ExtraFiles = []*os.File{lock}
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: namespaces, Setsid: true, PidFD: &h.pidfd}
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("make namespaces: %w", err)
	}
	h.pid = cmd.Process.Pid
	h.stop = sync.OnceValue(func() error {
		h.mu.Lock()
		unix.Close(h.pidfd)
		h.pidfd = -1
		h.mu.Unlock()
		stdin.Close()
		if err := cmd.Wait(); err != nil {
			return fmt.Errorf("%w: %s", err, bytes.TrimSpace(stderr.Bytes()))
		}
		return nil
	})
	if _, err := io.ReadFull(stdout, make([]byte, 1)); err != nil {
		return nil, errors.Join(errors.New("set up namespaces"), h.stop())
	}
	return h, nil
}

// enter calls f on a thread that is in some of the holder's namespaces. The
// thread ends with f, so nothing else ever runs there.
func (h *holder) enter(namespaces int, f func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == os.Getpid() {
			// The main thread cannot end, and /proc/self shows its namespaces.
			defer runtime.UnlockOSThread()
			done <- h.enter(namespaces, f)
			return
		}
		if err := h.join(namespaces); err != nil {
			done <- fmt.Errorf("enter test host: %w", err)
			return
		}
		done <- f()
	}()
	return <-done
}

func (h *holder) join(namespaces int) error {
	h.mu.RLock()
	defer h.mu.RUnlock()
	if h.pidfd < 0 {
		return os.ErrClosed
	}
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	return unix.Setns(h.pidfd, namespaces)
}

// feed runs one of the machine's programs in the holder's network namespace.
func (h *holder) feed(input string, command ...string) error {
	cmd := exec.Command("/usr/bin/env", command...)
	cmd.Env, cmd.Stdin = []string{"PATH=" + systemPath}, strings.NewReader(input)
	return h.enter(unix.CLONE_NEWNET, func() error {
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w: %s\n%s", command[0], err, out, input)
		}
		return nil
	})
}

func (h *holder) ip(commands ...string) error {
	return h.feed(strings.Join(commands, "\n")+"\n", "ip", "-batch", "-")
}

// sysctl applies settings such as net/ipv4/ip_forward=1.
func (h *holder) sysctl(settings ...string) error {
	return h.enter(unix.CLONE_NEWNET, func() error {
		for _, s := range settings {
			name, value, _ := strings.Cut(s, "=")
			if !strings.HasPrefix(name, "net/") {
				return fmt.Errorf("sysctl %s belongs to the machine, not to a test host", name)
			}
			if err := os.WriteFile("/proc/sys/"+name, []byte(value), 0); err != nil {
				return err
			}
		}
		return nil
	})
}
