package shim

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/containerd/console"
	runc "github.com/containerd/go-runc"
	"github.com/containerd/log"
	"golang.org/x/sys/unix"
)

// drainTimeout bounds the wait for a process's last output, which a child may hold open.
const drainTimeout = 10 * time.Second

var errCallerGone = errors.New("containerd no longer waits for the process")

// streams copy between containerd's FIFOs and a process's pipes or terminal. The shim
// holds both ends of each FIFO, so that a process never notices that containerd has gone.
type streams struct {
	// keep is for a container's output, which the next containerd reads if this one does not.
	keep       bool
	callerGone <-chan struct{}

	terminal *console.EpollConsole
	// stdin is the writing end that keeps the process's input open.
	stdin   *os.File
	all     []io.Closer
	outputs sync.WaitGroup
	// drained is closed once the output has ended, and containerd has read all that is kept.
	drained chan struct{}
}

// connect calls start with the pipes or the socket for a terminal, and then begins to copy.
func (s *streams) connect(stdio Stdio, uid, gid int, start func(runc.IO, runc.ConsoleSocket) error) error {
	stdin, inErr := s.openInput(stdio.Stdin)
	stdout, outErr := s.openOutput(stdio.Stdout)
	stderr, errErr := s.openOutput(stdio.Stderr)
	err := errors.Join(inErr, outErr, errErr)
	var ends processEnds
	if err == nil && stdio.Terminal {
		ends, err = s.attachTerminal(start)
	} else if err == nil {
		ends, err = s.attachPipes(stdio, uid, gid, start)
	}
	if err != nil {
		s.close()
		return err
	}
	if stdin != nil {
		go func() {
			_, _ = io.Copy(ends.stdin, stdin) // The process need not read it all.
			ends.stdin.Close()
		}()
	}
	s.copyOutput(stdout, ends.stdout)
	s.copyOutput(stderr, ends.stderr)
	go func() {
		s.outputs.Wait()
		close(s.drained)
	}()
	return nil
}

// processEnds are the shim's ends of what a process has as its streams.
type processEnds struct {
	stdin          io.WriteCloser
	stdout, stderr io.Reader
}

func (s *streams) attachPipes(stdio Stdio, uid, gid int, start func(runc.IO, runc.ConsoleSocket) error) (processEnds, error) {
	var pipes runc.IO
	var err error
	if stdio == (Stdio{}) {
		pipes, err = runc.NewNullIO()
	} else {
		pipes, err = runc.NewPipeIO(uid, gid, func(o *runc.IOOption) {
			o.OpenStdin, o.OpenStdout, o.OpenStderr = stdio.Stdin != "", stdio.Stdout != "", stdio.Stderr != ""
		})
	}
	if err != nil {
		return processEnds{}, err
	}
	s.all = append(s.all, pipes)
	return processEnds{pipes.Stdin(), pipes.Stdout(), pipes.Stderr()}, start(pipes, nil)
}

// terminals waits for all of the pod's terminals, from the first one on.
var terminals = sync.OnceValues(func() (*console.Epoller, error) {
	poller, err := console.NewEpoller()
	if err == nil {
		go func() { log.L.WithError(poller.Wait()).Error("wait for the pod's terminals") }()
	}
	return poller, err
})

func (s *streams) attachTerminal(start func(runc.IO, runc.ConsoleSocket) error) (none processEnds, _ error) {
	poller, err := terminals()
	if err != nil {
		return none, err
	}
	socket, err := runc.NewTempConsoleSocket()
	if err != nil {
		return none, err
	}
	defer socket.Close()
	if err := start(nil, socket); err != nil {
		return none, err
	}
	master, err := socket.ReceiveMaster()
	if err != nil {
		return none, fmt.Errorf("take the terminal from the runtime: %w", err)
	}
	s.all = append(s.all, master)
	if s.terminal, err = poller.Add(master); err != nil {
		return none, err
	}
	// The terminal stays open after the end of its input, since it also carries the output.
	return processEnds{stdin: unclosed{s.terminal}, stdout: s.terminal}, nil
}

type unclosed struct{ io.Writer }

func (unclosed) Close() error { return nil }

func (s *streams) open(fifo string, flag int) (*os.File, error) {
	f, err := os.OpenFile(fifo, flag|unix.O_NONBLOCK, 0)
	if err == nil {
		s.all = append(s.all, f)
	}
	return f, err
}

func (s *streams) openInput(fifo string) (f *os.File, err error) {
	if fifo == "" {
		return nil, nil
	} else if f, err = s.open(fifo, os.O_RDONLY); err == nil {
		s.stdin, err = s.open(fifo, os.O_WRONLY)
	}
	return f, err
}

// openOutput waits for containerd to open the FIFO, which it does in the background.
// If the shim had written and closed by then, the output would be lost.
func (s *streams) openOutput(fifo string) (*os.File, error) {
	if fifo == "" {
		return nil, nil
	}
	for ; !isClosed(s.callerGone); time.Sleep(time.Millisecond) {
		probe, err := unix.Open(fifo, unix.O_WRONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err == nil {
			defer unix.Close(probe)
			return s.open(fifo, os.O_RDWR)
		} else if !errors.Is(err, unix.ENXIO) {
			return nil, &os.PathError{Op: "open", Path: fifo, Err: err}
		}
	}
	return nil, errCallerGone
}

func (s *streams) copyOutput(fifo *os.File, from io.Reader) {
	if fifo == nil {
		return
	} else if from == nil {
		fifo.Close() // A terminal has no separate stderr.
		return
	}
	s.outputs.Go(func() {
		_, _ = io.Copy(fifo, from) // A terminal ends with an error.
		// If containerd is away, the kernel would drop what is left in a FIFO that no one holds.
		for pause := 100 * time.Microsecond; s.keep && hasData(fifo); pause = min(2*pause, 100*time.Millisecond) {
			time.Sleep(pause)
		}
		fifo.Close()
	})
}

// hasData is false for a FIFO that has been closed.
func hasData(fifo *os.File) bool {
	var unread int
	if raw, err := fifo.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { unread, _ = unix.IoctlGetInt(int(fd), unix.TIOCINQ) })
	}
	return unread > 0
}

func (s *streams) resize(width, height uint16) error {
	if s.terminal == nil {
		return nil
	}
	return s.terminal.Resize(console.WinSize{Width: width, Height: height})
}

func (s *streams) closeStdin() {
	if s.stdin != nil {
		s.stdin.Close()
	}
}

// processEnded lets the output of a terminal end once it is all read. A child may still hold it open.
func (s *streams) processEnded() {
	if s.terminal != nil {
		poller, _ := terminals()
		_ = s.terminal.Shutdown(poller.CloseConsole) // It fails only for one that is closed.
	}
}

func (s *streams) drain() {
	select {
	case <-s.drained:
	case <-time.After(drainTimeout):
	}
}

func (s *streams) finish() {
	s.drain()
	s.close()
}

func (s *streams) close() {
	for _, c := range s.all {
		c.Close()
	}
}
