// Package builder runs upstream's BuildKit in the node, from a client's first connection
// until a minute after the last. It keeps its layers in containerd, runs steps with runc on
// the pods' network, and hands each image that it names to the pods' side.
package builder

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"syscall"
	"time"

	"kelp/internal/contract/nodefs"
	"kelp/internal/node/builder/buildcache"
	"kelp/internal/sys/lockfile"
)

// ServeCommand is the command of kelp-builder that calls Serve.
const ServeCommand = "serve"

// fdStarted is closed by a builder once it listens, or takes the reason why it never will.
const fdStarted = 3

// Connect joins in and out to the builder, which it starts if none runs.
func Connect(ctx context.Context, in io.Reader, out io.Writer) error {
	if err := os.MkdirAll(nodefs.BuilderRun, 0o711); err != nil {
		return err
	}
	using, err := lockfile.Wait(ctx, buildcache.ClientsLock, lockfile.Shared)
	if err != nil {
		return err
	}
	defer using.Close()
	_ = os.Chtimes(using.Name(), time.Time{}, time.Now()) // The builder looks only once a second.
	conn, err := dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	go func() {
		_, _ = io.Copy(conn, in)
		_ = conn.CloseWrite()
	}()
	_, err = io.Copy(out, conn)
	return err
}

func dial(ctx context.Context) (*net.UnixConn, error) {
	starting, err := lockfile.Wait(ctx, nodefs.BuilderRun+"/start.lock", lockfile.Exclusive)
	if err != nil {
		return nil, err
	}
	defer starting.Close()
	address := &net.UnixAddr{Name: buildcache.Socket}
	if conn, err := net.DialUnix("unix", nil, address); err == nil {
		return conn, nil
	} else if err := start(); err != nil {
		return nil, fmt.Errorf("start the builder: %w", err)
	}
	conn, err := net.DialUnix("unix", nil, address)
	if err != nil {
		return nil, errors.New("the builder ended as it started; kelp logs builder says why")
	}
	return conn, nil
}

func start() error {
	// Only a crash of the Go runtime is written here.
	stderr, err := os.OpenFile(nodefs.Logs+"/"+nodefs.BuilderLog+".log", os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer stderr.Close()
	started, theirs, err := os.Pipe()
	if err != nil {
		return err
	}
	defer started.Close()
	cmd := exec.Command(nodefs.Builder, ServeCommand)
	cmd.Stderr, cmd.ExtraFiles, cmd.SysProcAttr = stderr, []*os.File{theirs}, &syscall.SysProcAttr{Setsid: true}
	if err := errors.Join(cmd.Start(), theirs.Close()); err != nil {
		return err
	}
	go func() { _ = cmd.Wait() }() // Once this process has ended, init does so.
	reason, err := io.ReadAll(started)
	if len(reason) > 0 {
		return errors.New(string(reason))
	}
	return err
}
