package cli

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"kelp/internal/cluster"
)

const maxKubeconfigSize = 1 << 20

// readBootstrap reads the file of --bootstrap-kubeconfig, which may be a pipe.
func (a *app) readBootstrap(path string) (*cluster.Bootstrap, error) {
	fail := func(err error) (*cluster.Bootstrap, error) {
		if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
			err = pathErr.Err
		}
		return nil, fmt.Errorf("--bootstrap-kubeconfig %s: %w", path, err)
	}
	in, name := a.In, "standard input"
	if path != "-" {
		f, err := os.Open(path)
		if err != nil {
			return fail(err)
		}
		defer f.Close()
		in, name = f, path
	}
	data, err := io.ReadAll(io.LimitReader(in, maxKubeconfigSize+1))
	if err != nil {
		return fail(err)
	} else if len(data) > maxKubeconfigSize {
		return fail(errors.New("it is larger than 1 MiB, the limit for a kubeconfig"))
	}
	return &cluster.Bootstrap{Kubeconfig: data, Path: name}, nil
}
