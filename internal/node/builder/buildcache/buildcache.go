// Package buildcache is what the rest of the node knows of the builder: where it keeps
// its cache, how to read what it has built, and how to remove all that.
package buildcache

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/leases"
	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/lockfile"
	"kelp/internal/sys/unixsock"
	"kelp/internal/sys/wire"
)

const (
	// Root has BuildKit's databases, and Namespace of containerd has its layers. They are
	// apart from the pods', so that neither's garbage collection or repair harms the other.
	Root      = nodefs.Data + "/builder"
	Namespace = "kelp-build"

	// Socket has BuildKit's API while the builder runs.
	Socket = nodefs.BuilderRun + "/socket"
	// ClientsLock is shared by all connections to it. Whoever holds it alone may end the builder.
	ClientsLock = nodefs.BuilderRun + "/clients.lock"

	// AdoptCommand is the command of kelp-kube that loads the images in BuiltFormat.
	AdoptCommand = "image-adopt"
)

// BuiltFormat lists images of Namespace, by the names that pods are to use.
var BuiltFormat = wire.Format[[]images.Image]{MaxBytes: 16 << 20}

// Connect returns a client of containerd for Namespace.
func Connect() (*client.Client, error) {
	return client.New(nodefs.ContainerdSocket, client.WithDefaultNamespace(Namespace))
}

// Fetcher reads the parts of built images.
func Fetcher(c *client.Client) remotes.FetcherFunc {
	return func(ctx context.Context, part ocispec.Descriptor) (io.ReadCloser, error) {
		return content.BlobReadSeeker(namespaces.WithNamespace(ctx, Namespace), c.ContentStore(), part)
	}
}

// ErrInUse keeps Prune from its work.
var ErrInUse = errors.New("the build cache stays, since a client is connected to the builder")

// Prune ends an idle builder, and removes the cache.
func Prune(ctx context.Context) error {
	if _, err := os.Stat(Root); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err := os.MkdirAll(nodefs.BuilderRun, 0o700); err != nil {
		return err
	}
	// The connection of a build that has just ended takes a moment to close.
	patient, cancel := context.WithTimeoutCause(ctx, 2*time.Second, ErrInUse)
	defer cancel()
	lock, err := lockfile.Wait(patient, ClientsLock, lockfile.Exclusive)
	if err != nil {
		return err
	}
	defer lock.Close()
	if conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: Socket}); err == nil {
		defer conn.Close()
		builder, err := unixsock.Peer(conn)
		if err == nil {
			err = syscall.Kill(int(builder.Pid), syscall.SIGKILL)
		}
		if err != nil {
			return fmt.Errorf("end the builder: %w", err)
		}
		_, _ = io.Copy(io.Discard, conn) // This ends when the builder has.
	}
	return Remove(ctx)
}

// Remove removes the cache of a builder that does not run. The databases go first,
// and the folder last, so that the next builder sees if a crash has come between.
func Remove(ctx context.Context) error {
	entries, _ := os.ReadDir(Root)
	for _, entry := range entries {
		if err := os.RemoveAll(Root + "/" + entry.Name()); err != nil {
			return err
		}
	}
	c, err := Connect()
	if err != nil {
		return err
	}
	defer c.Close()
	built, err := c.ImageService().List(ctx)
	for _, img := range built {
		err = errors.Join(err, c.ImageService().Delete(ctx, img.Name))
	}
	held, listErr := c.LeasesService().List(ctx)
	for i, lease := range held {
		var options []leases.DeleteOpt
		if i == len(held)-1 {
			options = append(options, leases.SynchronousDelete)
		}
		err = errors.Join(err, c.LeasesService().Delete(ctx, lease, options...))
	}
	if err = errors.Join(err, listErr); err != nil {
		return err
	}
	return os.RemoveAll(Root)
}
