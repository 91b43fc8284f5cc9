package cni

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// The gate holds a new pod back until the policy controller has put the rules
// for it in force. The plugin sends the link's name on a line, and the
// controller answers with a line: "ok", or what went wrong.

const gateOpen = "ok"

func (s State) gate() string { return filepath.Join(string(s), "policy.sock") }

// awaitPolicy keeps trying while the controller is away: it starts beside the
// kubelet, and may be a moment later.
func (s State) awaitPolicy(ctx context.Context, link string) error {
	for {
		answer, err := s.ask(ctx, link)
		if answer == gateOpen {
			return nil
		} else if err == nil {
			return fmt.Errorf("enforce the pod's network policies: %s", answer)
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("wait for the network policy controller: %w", err)
		case <-time.After(20 * time.Millisecond):
		}
	}
}

func (s State) ask(ctx context.Context, link string) (string, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", s.gate())
	if err != nil {
		return "", err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if _, err := fmt.Fprintln(conn, link); err != nil {
		return "", err
	}
	return readLine(conn)
}

// ServeGate calls admit for each new pod, which starts only if admit returns
// nil. It blocks until ctx ends.
func (s State) ServeGate(ctx context.Context, admit func(context.Context, Attachment) error) error {
	if err := errors.Join(os.MkdirAll(string(s), 0o700), os.RemoveAll(s.gate())); err != nil {
		return err
	}
	l, err := net.Listen("unix", s.gate())
	if err != nil {
		return err
	}
	defer l.Close()
	defer context.AfterFunc(ctx, func() { l.Close() })()
	for {
		conn, err := l.Accept()
		if ctx.Err() != nil {
			return nil
		} else if err != nil {
			return err
		}
		go s.answer(ctx, conn, admit)
	}
}

func (s State) answer(ctx context.Context, conn net.Conn, admit func(context.Context, Attachment) error) {
	defer conn.Close()
	link, err := readLine(conn)
	if err != nil {
		return
	}
	a, err := s.Attachment(filepath.Base(link))
	if err == nil {
		err = admit(ctx, a)
	}
	// A write that fails means that the plugin has given up.
	if err == nil {
		_, _ = fmt.Fprintln(conn, gateOpen)
	} else if ctx.Err() == nil {
		_, _ = fmt.Fprintln(conn, strings.ReplaceAll(err.Error(), "\n", " "))
	}
}

func readLine(r io.Reader) (string, error) {
	line, err := bufio.NewReader(io.LimitReader(r, 4096)).ReadString('\n')
	if err != nil {
		return "", err
	}
	return strings.TrimSuffix(line, "\n"), nil
}
