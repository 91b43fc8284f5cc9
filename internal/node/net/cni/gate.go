package cni

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"kelp/internal/sys/wire"
)

// The gate holds a new pod back until the policy controller has put the rules
// for it in force. The plugin sends the link's name, and the controller's reply
// is what went wrong, if anything.
var gateCall = wire.Call[string, string]{Request: wire.Format[string]{MaxBytes: 1 << 10}, Reply: wire.Format[string]{MaxBytes: 1 << 20}}

func (s State) gate() string { return filepath.Join(string(s), "policy.sock") }

// awaitPolicy keeps trying while the controller is away: it starts beside the
// kubelet, and may be a moment later.
func (s State) awaitPolicy(ctx context.Context, link string) error {
	for {
		failure, err := s.ask(ctx, link)
		if err == nil && failure == "" {
			return nil
		} else if err == nil {
			return fmt.Errorf("enforce the pod's network policies: %s", failure)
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
	return gateCall.Do(ctx, conn, link)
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
	// If this fails the plugin has given up, or will ask the next controller.
	_ = gateCall.Answer(conn, func(link string) (string, error) {
		a, err := s.Attachment(filepath.Base(link))
		if err == nil {
			err = admit(ctx, a)
		}
		if err == nil {
			return "", nil
		}
		return strings.ReplaceAll(err.Error(), "\n", " "), ctx.Err()
	})
}
