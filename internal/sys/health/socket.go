package health

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"

	"kelp/internal/sys/unixsock"
	"kelp/internal/sys/untrusted"
	"kelp/internal/sys/wire"
)

// The limits on a process's answer.
const (
	maxEntries = 16
	maxEntry   = 1000
)

var answerFormat = wire.Format[Report]{MaxBytes: 256 << 10}

func socketName(process string) string { return process + ".health.sock" }

// Server answers for one process in the node. A connection is the question, and
// the answer is a Report.
type Server struct {
	mu     sync.Mutex
	checks []Check
}

// Add adds a check, at any time.
func (s *Server) Add(check Check) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.checks = append(s.checks, check)
}

// Listen starts to answer in folder, for the life of the process.
func (s *Server) Listen(folder, process string) error {
	dir, err := os.Open(folder)
	if err != nil {
		return err
	}
	defer dir.Close()
	listener, err := unixsock.Listen(dir, socketName(process))
	if err != nil {
		return err
	}
	go unixsock.Serve(listener, s.answer)
	return nil
}

func (s *Server) answer(conn *net.UnixConn) {
	s.mu.Lock()
	checks := slices.Clone(s.checks)
	s.mu.Unlock()
	// The keeper may have stopped waiting.
	_ = answerFormat.Write(conn, Run(context.Background(), CheckTime, checks...).bounded())
}

// Ask asks the Server of a process, and trusts nothing in its answer.
func Ask(ctx context.Context, dir *os.File, process string) (Report, error) {
	conn, err := unixsock.Dial(ctx, dir, socketName(process))
	if err != nil {
		return Report{}, err
	}
	r, err := answerFormat.Receive(ctx, conn)
	if errors.Is(err, io.EOF) {
		return Report{}, errors.New("it hung up")
	} else if err != nil {
		return Report{}, fmt.Errorf("its answer cannot be read: %s", line(err.Error()))
	}
	return r.bounded(), nil
}

func (r Report) bounded() Report { return Report{lines(r.Problems), lines(r.Warnings)} }

func lines(entries []string) (safe []string) {
	for _, entry := range entries[:min(len(entries), maxEntries)] {
		safe = append(safe, line(entry))
	}
	return safe
}

// line makes text one short line that is safe to print.
func line(text string) string {
	return strings.Join(strings.Fields(untrusted.Text(text[:min(len(text), maxEntry)])), " ")
}
