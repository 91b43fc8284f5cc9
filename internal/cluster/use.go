package cluster

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"kelp/internal/keeper"
	"kelp/internal/lockfile"
	"kelp/internal/shell"
	"kelp/internal/state"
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
		return nil, fmt.Errorf("cluster %q has never started; run %s", c.Name, Command(c, "up"))
	}
	return data, err
}

// CheckRunning fails, with the remedy, unless this host runs the cluster.
func CheckRunning(ctx context.Context, c state.Cluster) error {
	if !lockfile.Held(c.Node().Lock()) {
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

// Kubectl returns the program that is kubectl when called by that name.
func Kubectl(ctx context.Context, home state.Home, p Progress) (string, error) {
	programs, err := unpack(ctx, home, p)
	if err != nil {
		return "", err
	}
	defer programs.Lock.Close()
	return filepath.Join(programs.Dir, "bin", "kelp-kube"), nil
}
