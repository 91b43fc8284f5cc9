package singleid

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"

	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	"github.com/containerd/log"
	"golang.org/x/sys/unix"
)

// A move takes a process into another user namespace, after an execve and
// before the program's first instruction. Only then is it sure to have one
// thread, as setns demands. A move lasts until an execve of its thread
// succeeds, since signals restart the call and a search of PATH repeats it.
type move struct {
	pid int
	// verdict is the answer to the thread's execve, once decided is closed.
	verdict answer
	decided chan struct{}
}

// askForNamespace is the descriptor for which a setns of a process that is
// being moved returns the right one.
const askForNamespace = ^uint32(0)

// moveOf returns the move of a thread, which it begins if there is none.
func (c *Container) moveOf(ctx context.Context, thread int, who creds) *move {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.moving[thread] == nil {
		c.moving[thread] = &move{pid: int(statusField(thread, "Tgid", 10)), decided: make(chan struct{})}
		go c.carryOut(ctx, c.moving[thread], thread, who)
	}
	return c.moving[thread]
}

func (c *Container) carryOut(ctx context.Context, m *move, thread int, who creds) {
	// A container that asked not to be root must not run as root. A program
	// that drops root by itself still gets its IDs from emulate.
	required := c.user.UID != 0
	podLog := io.Discard
	if required {
		if f, err := os.OpenFile(procPath(thread, "fd/2"), os.O_WRONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0); err == nil {
			defer f.Close()
			podLog = f
		}
	}
	var once sync.Once
	decide := func(a answer) { once.Do(func() { m.verdict = a; close(m.decided) }) }

	// As an execve does, so that the program cannot take root back.
	who.uids.saved, who.gids.saved = who.uids.effective, who.gids.effective
	_, err := c.namespaces.showing(who.uids.effective, who.gids.effective)
	if err == nil {
		err = c.table.set(thread, who)
	}
	if err == nil {
		err = runTracer(thread, required, func() { decide(proceed) })
	}
	if err != nil && !errors.Is(err, unix.ESRCH) {
		err = fmt.Errorf("run as user %d on a node with a single ID: %w", who.uids.effective, err)
		log.G(ctx).Warn(err)
		_, _ = fmt.Fprintln(podLog, "kelp:", err)
	}
	if required {
		decide(outcome(unix.EPERM))
	}
	decide(proceed)
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.moving, thread)
}

// runTracer runs Trace in a process of its own: the shim waits for every child,
// and would take a tracee's stops for its end.
func runTracer(thread int, required bool, attached func()) error {
	report, w, err := os.Pipe()
	if err != nil {
		return err
	}
	defer report.Close()
	tracer := exec.Command("/proc/self/exe", TracerEntry, strconv.Itoa(thread), strconv.FormatBool(required))
	tracer.Stdout, tracer.Stderr = w, w
	exits, err := reaper.Default.Start(tracer)
	w.Close()
	if err != nil {
		return err
	}
	complaint := make(chan string)
	go func() {
		lines := bufio.NewReader(report)
		first, _ := lines.ReadString('\n')
		if first == attachedLine {
			first = ""
			attached()
		}
		rest, _ := io.ReadAll(lines)
		complaint <- strings.TrimSpace(first + string(rest))
	}()
	status, err := reaper.Default.Wait(tracer, exits)
	if text := <-complaint; err == nil && status != 0 {
		err = errors.New(cmp.Or(text, fmt.Sprint("the tracer ended with status ", status)))
	}
	return err
}

// setns lets a process that is being moved into its namespace, and holds all
// others to the pod's profile.
func (c *Container) setns(l listener, call call) answer {
	ours := uint32(call.args[1]) == unix.CLONE_NEWUSER && c.isMoving(int(call.thread)) && c.namespaces.place(int(call.thread)) == inNode
	switch {
	case ours && uint32(call.args[0]) == askForNamespace:
		fd, err := c.giveNamespace(l, call)
		if err != nil {
			return outcome(err)
		}
		return result(int64(fd))
	case ours || c.allowSetns:
		return proceed
	}
	return outcome(unix.EPERM)
}

func (c *Container) isMoving(pid int) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, m := range c.moving {
		if m.pid == pid {
			return true
		}
	}
	return false
}

func (c *Container) giveNamespace(l listener, call call) (int, error) {
	who, err := c.table.get(int(call.thread))
	if err != nil {
		return 0, err
	}
	namespace, err := c.namespaces.showing(who.uids.effective, who.gids.effective)
	if err != nil {
		return 0, err
	}
	return l.give(call, namespace)
}
