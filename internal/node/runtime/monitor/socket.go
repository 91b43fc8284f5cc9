package monitor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"kelp/internal/sys/unixsock"
	"kelp/internal/sys/wire"
)

// A pause is one connection to the monitor's socket. The monitor greets, the client asks,
// the monitor answers, and the pause lasts until the client closes its side. The monitor
// then answers once more, which shows that it has kept the pause throughout.
type pauseMessage struct {
	Error string `json:"error,omitempty"`
}

var pauseFormat = wire.Format[pauseMessage]{MaxBytes: 4096}

// greetingTime is how long a monitor may take to greet.
const greetingTime = 10 * time.Second

// ServePauses answers Pause at a socket until ctx ends.
func (m *Monitor) ServePauses(ctx context.Context, socket string) error {
	_ = os.Remove(socket) // The last monitor leaves it.
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { l.Close() })
	go unixsock.Serve(l, func(conn *net.UnixConn) {
		if pauseFormat.Write(conn, pauseMessage{}) != nil {
			return
		} else if _, err := pauseFormat.Read(conn); err != nil {
			return
		}
		// A write fails only if the client has gone, and the copy then ends at once.
		resume, err := m.pause(ctx)
		if err != nil {
			_ = pauseFormat.Write(conn, pauseMessage{Error: err.Error()})
			return
		}
		_ = pauseFormat.Write(conn, pauseMessage{})
		_, _ = io.Copy(io.Discard, conn)
		resume()
		_ = pauseFormat.Write(conn, pauseMessage{})
	})
	return nil
}

// Pause has the node's monitor stop the containers that can write to a volume, and start
// no other, so that a copy is what a crash would have left. They go on when resume is
// called, or this process ends. resume fails if they may have gone on before.
//
// A node whose containerd is broken needs a snapshot most. So if no monitor answers, this
// process pauses the containers by the records in bundles.
func Pause(ctx context.Context, socket, bundles string) (resume func() error, _ error) {
	conn, err := greeted(ctx, socket)
	if err != nil {
		resume, err := New(ctx, Options{Bundles: bundles}).pause(ctx)
		return func() error { resume(); return nil }, err
	}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	answers := pauseFormat.NewReader(conn)
	err = pauseFormat.Write(conn, pauseMessage{})
	answer, readErr := answers.Read()
	if err = cmp.Or(err, readErr); err == nil && answer.Error != "" {
		err = errors.New(answer.Error)
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return func() error {
		defer conn.Close()
		_ = conn.CloseWrite() // The read says what went wrong.
		if _, err := answers.Read(); err != nil {
			return fmt.Errorf("containerd has ended during the pause (%w); try again", err)
		}
		return nil
	}, nil
}

func greeted(ctx context.Context, socket string) (*net.UnixConn, error) {
	dialed, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return nil, err
	}
	conn := dialed.(*net.UnixConn)
	if err = conn.SetReadDeadline(time.Now().Add(greetingTime)); err == nil {
		_, err = pauseFormat.Read(conn)
	}
	if err = cmp.Or(err, conn.SetReadDeadline(time.Time{})); err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}
