package cluster

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"

	"kelp/internal/contract/shell"
	"kelp/internal/host/keeper"
	"kelp/internal/host/payload"
	"kelp/internal/host/state"
)

// Exec runs a command in the node and returns its exit code.
func Exec(ctx context.Context, c state.Cluster, req shell.Request, streams shell.Streams) (int, error) {
	conn, err := client(c).Shell(ctx)
	if errors.Is(err, keeper.ErrAbsent) {
		return 0, notRunning(c)
	} else if err != nil {
		return 0, err
	}
	return shell.Run(ctx, conn, req, streams)
}

// Kubeconfig returns a kubeconfig with just this cluster.
func Kubeconfig(c state.Cluster) ([]byte, error) {
	if _, err := load(c); err != nil {
		return nil, err
	}
	if err := CheckAdmin(c); err != nil {
		return nil, err
	}
	data, err := os.ReadFile(c.Kubeconfig())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("cluster %q has no kubeconfig yet; %s writes it", c.Name, Command(c, "up"))
	}
	return data, err
}

// CheckRunning fails, with the remedy, unless this host runs the cluster.
func CheckRunning(ctx context.Context, c state.Cluster) error {
	if !c.Node().Locked() {
		return notRunning(c)
	}
	if err := elsewhere(c); err != nil {
		// The host may only have changed its name.
		if _, askErr := client(c).Status(ctx); askErr != nil {
			return err
		}
	}
	return nil
}

// DialNetwork returns a connection for connect.Call, and a process in the node's network namespace.
func DialNetwork(ctx context.Context, c state.Cluster) (_ net.Conn, nodePID int, _ error) {
	if err := CheckAdmin(c); err != nil {
		return nil, 0, err
	}
	conn, nodePID, err := client(c).Connect(ctx)
	if errors.Is(err, keeper.ErrAbsent) {
		err = notRunning(c)
	}
	return conn, nodePID, err
}

// Program returns the path of one of the payload's programs, to run on the host.
func Program(ctx context.Context, home state.Home, name string, p Progress) (string, error) {
	programs, err := unpack(ctx, home, false, p)
	if err != nil {
		return "", err
	}
	defer programs.Lock.Close()
	return filepath.Join(programs.Dir, "bin", name), nil
}

// unpack makes sure that this kelp's programs are on disk.
func unpack(ctx context.Context, home state.Home, withBuilder bool, p Progress) (*payload.Unpacked, error) {
	archive, err := payload.OpenOwn()
	if err != nil {
		return nil, err
	}
	defer archive.Close()
	done, step := func() {}, "Unpacking Kubernetes"
	if archive.WithBuilder = withBuilder; withBuilder {
		step = "Unpacking the builder"
	}
	programs, err := archive.Ensure(ctx, home.Payloads(), func() { done = p.Step(step) })
	if err == nil {
		done()
	}
	return programs, err
}
