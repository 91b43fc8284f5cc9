package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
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
func readFlag[T any](ctx context.Context, stdin io.Reader, flag, path string, parse func(io.Reader) (T, error)) (T, error) {
	value, err := await(ctx, func() (none T, _ error) {
		if path == "-" {
			return parse(stdin)
		}
		f, err := os.Open(path)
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
