package shell

import (
	"context"
	"fmt"
	"io"
)

// Streams are the user's side of a command.
type Streams struct {
	// Stdin may be nil.
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	// Resized yields the terminal's new sizes; it may be nil.
	Resized <-chan Terminal
}

// Run runs one command over conn and returns its exit code. When ctx ends
// first, the command is killed.
func Run(ctx context.Context, conn io.ReadWriteCloser, req Request, streams Streams) (int, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	context.AfterFunc(ctx, func() { conn.Close() })
	f := NewFramer(conn)
	if err := f.SendJSON(KindRequest, req); err != nil {
		return 0, err
	}
	go func() {
		if streams.Stdin != nil {
			if err := f.Forward(KindStdin, streams.Stdin); err != nil {
				cancel(err) // An early end of input must not pass for a whole one.
				return
			}
		}
		_ = f.Send(KindStdin, nil)
	}()
	go func() {
		for {
			select {
			case size := <-streams.Resized:
				_ = f.SendJSON(KindResize, size)
			case <-ctx.Done():
				return
			}
		}
	}()
	for {
		k, data, err := f.Receive()
		switch {
		case ctx.Err() != nil:
			return 0, context.Cause(ctx)
		case err != nil:
			return 0, fmt.Errorf("lost the connection to the node: %w", err)
		case k == KindStdout:
			_, err = streams.Stdout.Write(data)
		case k == KindStderr:
			_, err = streams.Stderr.Write(data)
		case k == KindExit && len(data) == 1:
			return int(data[0]), nil
		default:
			err = fmt.Errorf("the node sent a frame of unknown kind %d", k)
		}
		if err != nil {
			return 0, err
		}
	}
}
