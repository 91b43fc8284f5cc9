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

	"github.com/containerd/containerd/v2/defaults"
	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/util/grpcerrors"
	"github.com/moby/buildkit/worker"
	"github.com/sirupsen/logrus"
	"google.golang.org/grpc"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/builder/buildcache"
	"kelp/internal/node/runtime/fakeowner"
	"kelp/internal/sys/lockfile"
	"kelp/internal/sys/logfile"
)

// idleTime is how long the builder waits for another client.
const idleTime = time.Minute

// withOwners follows ServeCommand in the process whose owners package fakeowner keeps.
const withOwners = "with-owners"

// Serve is the builder's life, in a process that Connect has started.
func Serve(ctx context.Context, args []string) error {
	syscall.CloseOnExec(fdStarted)
	started := os.NewFile(fdStarted, "started")
	n, err := plan.Load()
	if err == nil && n.SingleID() && len(args) == 0 {
		cmd := exec.Command(nodefs.Builder, ServeCommand, withOwners)
		cmd.Stderr, cmd.ExtraFiles = os.Stderr, []*os.File{started}
		if err = fakeowner.Check(nodefs.Data); err != nil {
			err = fmt.Errorf("with a single ID, a build keeps files' owners in their extended attributes and access times, and the file system of %s cannot store those (%w); "+
				"make a cluster with KELP_HOME on a local disk, or ask the admin for subordinate IDs", n.Folder.OnHost(nodefs.Var), err)
		} else {
			err = fakeowner.Run(ctx, cmd, func() { started.Close() })
		}
	} else if err == nil {
		err = serve(ctx, n, started)
	}
	if err != nil {
		_, _ = io.WriteString(started, err.Error()) // After the start, only the log has it.
	}
	return err
}

func serve(ctx context.Context, n *plan.Node, started io.Closer) error {
	logrus.SetOutput(logfile.NewWriter(nodefs.Logs, nodefs.BuilderLog))
	controller, w, err := newController(ctx, n)
	if err != nil {
		return err
	}
	server := grpc.NewServer(
		grpc.ChainUnaryInterceptor(grpcerrors.UnaryServerInterceptor, (&adopter{images: w.ImageStore, content: w.ContentStore()}).intercept),
		grpc.StreamInterceptor(grpcerrors.StreamServerInterceptor),
		grpc.MaxRecvMsgSize(defaults.DefaultMaxRecvMsgSize), grpc.MaxSendMsgSize(defaults.DefaultMaxSendMsgSize),
	)
	controller.Register(server)
	_ = os.Remove(buildcache.Socket) // A builder that was killed leaves it.
	listener, err := net.Listen("unix", buildcache.Socket)
	if err != nil {
		return err
	}
	started.Close()
	go func() { _ = server.Serve(listener) }() // It ends with Stop.

	alone, err := awaitIdle(ctx, w)
	if err != nil {
		return err
	}
	defer alone.Close()
	server.Stop()
	return errors.Join(controller.Close(), closeCache())
}

// awaitIdle returns with the lock that keeps new clients waiting for the next builder.
func awaitIdle(ctx context.Context, w worker.Worker) (*os.File, error) {
	for lastUse := time.Now(); ; time.Sleep(time.Second) {
		if info, err := os.Stat(buildcache.ClientsLock); err == nil && info.ModTime().After(lastUse) || lockfile.Held(buildcache.ClientsLock) {
			lastUse = time.Now()
		} else if time.Since(lastUse) > idleTime {
			trim(ctx, w)
			if lock, err := lockfile.Try(buildcache.ClientsLock, lockfile.Exclusive); !errors.Is(err, lockfile.ErrHeld) {
				return lock, err
			}
		}
	}
}

// trim holds the cache to its limits. BuildKit does so only a minute after a build.
func trim(ctx context.Context, w worker.Worker) {
	removed := make(chan client.UsageInfo)
	defer close(removed)
	go func() {
		for range removed {
		}
	}()
	if err := w.Prune(ctx, removed, w.GCPolicy()...); err != nil {
		logrus.WithError(err).Warn("trim the build cache")
	}
}
