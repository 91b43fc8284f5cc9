// Package tracer does for a pod's shim what only ptrace can do. It moves a
// program that starts into another user namespace, and it holds a signal back
// until a call that the shim answers has ended.
//
// The work is done by a process of its own, which runs only while it has
// any: the shim waits for every child, and would take a tracee's stops for its end.
package tracer

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/pkg/sys/reaper"

	"kelp/internal/sys/wire"
)

// Entry is the first argument of a process that must call Serve.
const Entry = "internal-trace"

type request struct {
	ID     int
	Thread int
	// Guarded are the calls that no signal may interrupt.
	Guarded []int
	Move    bool
	// Required keeps the program from running unless it is moved.
	Required bool
}

// A request gets one report that it is Attached, if it comes so far, and then a last one.
type report struct {
	ID       int
	Attached bool
	Error    string
}

var (
	requestFormat = wire.Format[request]{MaxBytes: 4096}
	reportFormat  = wire.Format[report]{MaxBytes: 4096}
)

// Allowed reports whether the host allows ptrace at all.
func Allowed() bool {
	scope, _ := os.ReadFile("/proc/sys/kernel/yama/ptrace_scope")
	return strings.TrimSpace(string(scope)) != "3"
}

// Traced reports whether anyone traces the thread.
func Traced(thread int) bool { return Status(thread, "TracerPid", 10) != 0 }

// Status returns a number from /proc/PID/status, or 0 if the process has ended.
func Status(pid int, name string, base int) uint64 { return field(pid, "status", name, base) }

// OpenFlags returns the flags of a process's descriptor, such as O_NONBLOCK, or 0 if it has none by that number.
func OpenFlags(pid, fd int) int { return int(field(pid, "fdinfo/"+strconv.Itoa(fd), "flags", 8)) }

func field(pid int, file, name string, base int) uint64 {
	text, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/" + file)
	_, rest, _ := strings.Cut(string(text), "\n"+name+":\t")
	value, _, _ := strings.Cut(rest, "\n")
	n, _ := strconv.ParseUint(value, base, 64)
	return n
}

// Tracer is the shim's side. Its zero value is ready, and costs nothing until used.
type Tracer struct {
	mu      sync.Mutex
	running *process
}

// Guard keeps signals from interrupting the given calls in a thread's process
// and in its children, until they start another program.
func (t *Tracer) Guard(thread int, calls []int) error {
	return t.ask(request{Thread: thread, Guarded: calls}, func() {})
}

// Move takes a thread into another user namespace once it has started a program.
// The thread's execve may go ahead when attached is called. The tracee gets the
// namespace from setns(AskForNamespace), which the caller must answer. If the
// move is required, the program does not run without it.
func (t *Tracer) Move(thread int, required bool, attached func()) error {
	return t.ask(request{Thread: thread, Move: true, Required: required}, attached)
}

// Yield lets go of all processes, so that a debugger can trace them.
func (t *Tracer) Yield() {
	t.mu.Lock()
	p := t.running
	t.running = nil
	t.mu.Unlock()
	if p != nil {
		p.requests.Close()
		select {
		case <-p.ended:
		case <-time.After(5 * time.Second): // It waits for a process that is stopped.
		}
	}
}

var errEnded = errors.New("the tracer has ended")

func (t *Tracer) ask(r request, attached func()) error {
	// A tracer may leave just as it is asked.
	for range 2 {
		reports, err := t.send(r)
		if err != nil {
			return err
		}
		answer, answered := <-reports
		if answer.Attached {
			attached()
			if answer, answered = <-reports; !answered {
				return errEnded
			}
		}
		if answer.Error != "" {
			return errors.New(answer.Error)
		} else if answered {
			return nil
		}
	}
	return errEnded
}

// process is one run of the tracer. The Tracer's lock guards its fields.
type process struct {
	requests io.WriteCloser
	lastID   int
	waiting  map[int]chan<- report
	ended    chan struct{}
}

// send returns the request's reports. They end early if the tracer does.
func (t *Tracer) send(r request) (<-chan report, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.running == nil {
		if err := t.start(); err != nil {
			return nil, fmt.Errorf("start a tracer: %w", err)
		}
	}
	p, reports := t.running, make(chan report, 2)
	p.lastID++
	r.ID, p.waiting[p.lastID] = p.lastID, reports
	_ = requestFormat.Write(p.requests, r) // If this fails, the tracer is about to end.
	return reports, nil
}

func (t *Tracer) start() error {
	reports, w, err := os.Pipe()
	if err != nil {
		return err
	}
	defer w.Close()
	cmd := exec.Command("/proc/self/exe", Entry)
	cmd.Stdout = w
	requests, err := cmd.StdinPipe()
	if err != nil {
		return errors.Join(err, reports.Close())
	}
	exits, err := reaper.Default.Start(cmd)
	if err != nil {
		return errors.Join(err, reports.Close())
	}
	p := &process{requests: requests, waiting: map[int]chan<- report{}, ended: make(chan struct{})}
	t.running = p
	reaped := make(chan struct{})
	go func() {
		_, _ = reaper.Default.Wait(cmd, exits) // Its requests fail, whatever the cause.
		close(reaped)
	}()
	go func() {
		defer reports.Close()
		t.deliver(p, reports)
		<-reaped // Only now are its tracees free.
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.running == p {
			t.running = nil
		}
		for _, waiter := range p.waiting {
			close(waiter)
		}
		close(p.ended)
	}()
	return nil
}

func (t *Tracer) deliver(p *process, from io.Reader) {
	for reports := reportFormat.NewReader(from); ; {
		r, err := reports.Read()
		if err != nil {
			return
		}
		t.mu.Lock()
		p.waiting[r.ID] <- r
		if !r.Attached {
			delete(p.waiting, r.ID)
		}
		t.mu.Unlock()
	}
}
