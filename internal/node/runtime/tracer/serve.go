package tracer

import (
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// linger is how long a tracer with no tracee waits for the next one.
const linger = 3 * time.Second

// Serve is the tracer's process. It ends when its input does, or when it has had
// nothing to do for a while. Its caller must then exit, which frees all tracees.
func Serve(in io.Reader, out io.Writer) {
	s := &server{out: out, moves: map[int]request{}, done: make(chan struct{})}
	s.idle = time.AfterFunc(linger, s.leaveIfIdle)
	go func() {
		for requests := requestFormat.NewReader(in); ; {
			r, err := requests.Read()
			if err != nil {
				s.change(func() { s.leaving = true })
				return
			}
			s.change(func() { s.families++ })
			go s.carryOut(r)
		}
	}()
	<-s.done
}

type server struct {
	out  io.Writer
	done chan struct{}
	idle *time.Timer

	mu sync.Mutex
	// moves are those that wait for an execve, by thread.
	moves    map[int]request
	families int
	// busy counts the reasons for which a tracee would suffer if the tracer left now.
	busy    int
	leaving bool
}

// change runs f under the lock. If the tracer is to leave and may, it never returns.
func (s *server) change(f func()) {
	s.mu.Lock()
	if f(); s.leaving && s.busy == 0 {
		close(s.done)
		select {}
	}
	s.mu.Unlock()
}

func (s *server) addBusy(n int) { s.change(func() { s.busy += n }) }

func (s *server) leaveIfIdle() { s.change(func() { s.leaving = s.leaving || s.families == 0 }) }

func (s *server) tell(r request, attached bool, err error) {
	answer := report{ID: r.ID, Attached: attached}
	if err != nil && !errors.Is(err, unix.ESRCH) { // A tracee's end is no failure.
		answer.Error = err.Error()
	}
	_ = reportFormat.Write(s.out, answer) // If the shim is gone, the input ends too.
}

// carryOut answers a request, and stays with the processes that it has seized for
// it. Only the thread that seized a tracee can act on it.
func (s *server) carryOut(r request) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	s.addBusy(1)
	err := seize(r)
	if err != nil || !r.Move {
		s.tell(r, false, err)
	} else {
		s.expectMove(r)
	}
	s.addBusy(-1)
	(&family{server: s, guarded: r.Guarded, held: map[int]*hold{}}).follow()
	s.change(func() {
		s.families--
		s.idle.Reset(linger)
	})
}

func (s *server) expectMove(r request) {
	s.change(func() {
		if s.moves[r.Thread] = r; r.Required {
			s.busy++
		}
		s.tell(r, true, nil)
	})
	if !isOurs(r.Thread) { // Another thread of the tracer saw it end just before.
		s.endMove(r.Thread, func(request) error { return nil })
	}
}

// endMove runs finish if the thread was to be moved, and reports whether it was.
func (s *server) endMove(thread int, finish func(request) error) (found bool) {
	var r request
	s.change(func() {
		r, found = s.moves[thread]
		delete(s.moves, thread)
	})
	if found {
		if s.tell(r, false, finish(r)); r.Required {
			s.addBusy(-1)
		}
	}
	return found
}

// seize traces all threads of the request's process, unless it is traced already.
func seize(r request) error {
	options := uintptr(unix.PTRACE_O_TRACEEXEC | unix.PTRACE_O_TRACESYSGOOD |
		unix.PTRACE_O_TRACECLONE | unix.PTRACE_O_TRACEFORK | unix.PTRACE_O_TRACEVFORK)
	if r.Required {
		options |= unix.PTRACE_O_EXITKILL
	} else if isOurs(r.Thread) {
		return nil
	}
	if err := (&tracee{pid: r.Thread}).request(unix.PTRACE_SEIZE, options); err != nil {
		return fmt.Errorf("ptrace: %w", err)
	}
	// A thread that is not yet traced may start another.
	for more := !r.Move; more; {
		more = false
		threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", r.Thread))
		for _, entry := range threads {
			thread, _ := strconv.Atoi(entry.Name())
			more = (&tracee{pid: thread}).request(unix.PTRACE_SEIZE, options) == nil || more
		}
	}
	return nil
}

func isOurs(thread int) bool {
	return unix.Access(fmt.Sprint("/proc/self/task/", Status(thread, "TracerPid", 10)), unix.F_OK) == nil
}
