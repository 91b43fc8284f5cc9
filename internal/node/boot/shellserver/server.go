// Package shellserver runs the commands that the host asks for, with pipes or a
// terminal that are made in the node.
package shellserver

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"kelp/internal/contract/shell"
	"kelp/internal/sys/supervise"
	"kelp/internal/sys/unixsock"
)

// Server runs commands for clients.
type Server struct {
	Start supervise.StartFunc
	// Env is the commands' environment; its PATH is where they are looked up.
	Env []string
}

// cannotRun is the exit code, as in a shell, of a command that did not start.
const cannotRun = 127

// Serve answers clients until the listener is closed.
func (s *Server) Serve(l *net.UnixListener) {
	unixsock.Serve(l, func(conn *net.UnixConn) {
		f := shell.NewFramer(conn)
		left, leave := context.WithCancel(context.Background())
		defer leave()
		defer unixsock.OnHangup(conn, leave)()
		code, err := s.session(left, f)
		if err != nil {
			_ = f.Send(shell.KindStderr, fmt.Appendf(nil, "kelp: %v\n", err))
			code = cannotRun
		}
		_ = f.Send(shell.KindExit, []byte{byte(code)})
	})
}

// session runs one command, and kills it when ctx ends or the client leaves.
func (s *Server) session(ctx context.Context, f *shell.Framer) (int, error) {
	var req shell.Request
	k, data, err := f.Receive()
	if err != nil || k != shell.KindRequest || json.Unmarshal(data, &req) != nil || len(req.Args) == 0 {
		return 0, errors.New("malformed request")
	}
	path, err := s.lookPath(req.Args[0])
	if err != nil {
		return 0, err
	}
	cmd := &exec.Cmd{Path: path, Args: req.Args, Env: slices.Clone(s.Env), SysProcAttr: &syscall.SysProcAttr{Setsid: true}}
	ends := &ends{}
	defer ends.close()
	if req.Terminal != nil {
		err = ends.attachTerminal(cmd, *req.Terminal)
	} else {
		err = ends.attachPipes(cmd)
	}
	if err != nil {
		return 0, err
	}
	exited, err := s.Start(cmd)
	closeAll(ends.theirs)
	if err != nil {
		return 0, err
	}

	var outputs sync.WaitGroup
	for k, file := range ends.outputs {
		// A terminal ends with EIO, which is no fault.
		outputs.Go(func() { _ = f.Forward(k, lingering{file, ends}) })
	}
	ctx, leave := context.WithCancel(ctx)
	go func() {
		defer leave()
		ends.feed(f)
	}()
	var status syscall.WaitStatus
	select {
	case status = <-exited:
	case <-ctx.Done():
		// No exit has been reported, so the group is still this command's.
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		status = <-exited
	}
	ends.expire()
	outputs.Wait()
	if status.Signaled() {
		return 128 + int(status.Signal()), nil
	}
	return status.ExitStatus(), nil
}

func (s *Server) lookPath(name string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	for _, entry := range s.Env {
		if dirs, ok := strings.CutPrefix(entry, "PATH="); ok {
			for _, dir := range filepath.SplitList(dirs) {
				if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
					return path, nil
				}
			}
		}
	}
	return "", fmt.Errorf("%s: no such command in the node", name)
}

// feed passes the client's frames to the command until the client leaves.
func (e *ends) feed(f *shell.Framer) {
	for {
		k, data, err := f.Receive()
		var size shell.Terminal
		switch {
		case err != nil:
			return
		case k == shell.KindStdin && len(data) > 0:
			_, _ = e.input.Write(data) // A command need not read its input.
		case k == shell.KindStdin && !e.terminal:
			e.input.Close()
		case k == shell.KindResize && e.terminal && json.Unmarshal(data, &size) == nil:
			_ = resize(e.input, size)
		}
	}
}

// lingering reads a command's output. Once the command has ended, a pause ends
// the output too, since a child left in the background may hold it open.
type lingering struct {
	file *os.File
	ends *ends
}

func (l lingering) Read(p []byte) (int, error) {
	if l.ends.expired.Load() {
		_ = l.file.SetReadDeadline(time.Now().Add(linger))
	}
	n, err := l.file.Read(p)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = io.EOF
	}
	return n, err
}
