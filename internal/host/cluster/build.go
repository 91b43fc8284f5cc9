package cluster

import (
	"context"
	"fmt"
	"io"
	"path/filepath"

	"kelp/internal/contract/build"
	"kelp/internal/host/payload"
	"kelp/internal/host/state"
)

// ConnectBuilder joins a client of BuildKit's API to the node's builder, until either ends.
func ConnectBuilder(ctx context.Context, c state.Cluster, fromClient io.Reader, toClient io.Writer) error {
	if err := CheckRunning(ctx, c); err != nil {
		return err
	} else if err := client(c).UnpackBuilder(ctx); err != nil {
		return err
	}
	return runInNode(ctx, c, build.Connect, fromClient, toClient)
}

// BuilderAddress is where buildx and buildctl reach the builder while the node runs.
func BuilderAddress(c state.Cluster) (string, error) {
	const maxSocketPath = 107
	path := filepath.Join(string(c.Node()), state.BuilderSocket)
	if _, err := load(c); err != nil {
		return "", err
	} else if len(path) > maxSocketPath {
		return "", fmt.Errorf("a socket's path may have %d bytes, and %s has more; make a symbolic link to it, and give buildx or buildctl unix://LINK", maxSocketPath, path)
	}
	return "unix://" + path, nil
}

// BuildClient returns the program that is kelp build's client. It stays until held is closed.
func BuildClient(ctx context.Context, home state.Home, p Progress) (program string, held io.Closer, _ error) {
	programs, err := unpack(ctx, home, true, p)
	if err != nil {
		return "", nil, err
	}
	return filepath.Join(programs.Dir, payload.Builder), programs.Lock, nil
}
