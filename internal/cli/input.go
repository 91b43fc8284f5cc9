package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"kelp/internal/host/cluster"
	"kelp/internal/sys/atomicfile"
)

// await returns when read does or ctx ends. A read from a terminal or a pipe
// cannot be cancelled, so it is left to end with the process.
func await[T any](ctx context.Context, read func() (T, error)) (none T, _ error) {
	var value T
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		value, err = read()
	}()
	select {
	case <-done:
		return value, err
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
}

// readFlag parses the file that a flag names, which may be a pipe, or - for stdin.
func readFlag[T any](ctx context.Context, a *app, flag, path string, parse func(io.Reader) (T, error)) (T, error) {
	value, err := await(ctx, func() (none T, _ error) {
		if path == "-" {
			return parse(a.In)
		}
		f, err := a.open(path, 0)
		if err != nil {
			return none, err
		}
		defer f.Close()
		return parse(f)
	})
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	if err != nil {
		err = fmt.Errorf("%s %s: %w", flag, path, err)
	}
	return value, err
}

// open opens a file that the command line names.
func (a *app) open(path string, flags int) (*os.File, error) {
	if f := a.forRoot.Open(path); f != nil {
		return f, nil
	}
	return os.OpenFile(path, os.O_RDONLY|flags, 0)
}

// store replaces a private file that the command line names, once the new one is whole.
func (a *app) store(path string) cluster.Store {
	if a.forRoot != nil {
		return a.forRoot.Send
	}
	return func(fill func(io.Writer) error) error { return atomicfile.Stream(path, 0o600, fill) }
}

// typed reports whether the input comes from a terminal.
func (a *app) typed() bool {
	_, ok := terminal(a.In)
	return ok || a.forRoot != nil && a.forRoot.Typed
}
