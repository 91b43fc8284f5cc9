package keeper

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"kelp/internal/contract/build"
	"kelp/internal/contract/imagereport"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/shell"
	"kelp/internal/host/images"
	"kelp/internal/sys/health"
	"kelp/internal/sys/unixsock"
)

// serveBlobs gives the node its part of the image store until ctx ends.
func (k *keeper) serveBlobs(ctx context.Context, sockets *os.File) (serve func() error, _ error) {
	if err := k.blobs.Holder.Tidy(); err != nil {
		return nil, err
	}
	l, err := unixsock.Listen(sockets, nodefs.BlobSocketName)
	return func() error { return images.Serve(ctx, l, k.blobs.Handler()) }, err
}

func (k *keeper) checkBlobs() health.Report {
	if err := k.blobs.Unshared(); err != nil {
		return health.Warning("each node keeps and downloads its own copy of an image, since the image store cannot link files: %v", err)
	}
	return health.Report{}
}

// answerBuilder joins one of BuildKit's clients to the builder.
func (k *keeper) answerBuilder(conn *net.UnixConn) {
	if !isOwner(conn) {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	defer unixsock.OnHangup(conn, cancel)()
	err := k.mendPrograms(ctx, true)
	if err == nil {
		err = k.runInNode(ctx, build.Connect, conn, conn)
	}
	if err != nil && ctx.Err() == nil {
		k.log.Printf("reach the builder: %v", err)
	}
}

// forgetImage has the nodes drop what they have under a name that was just pushed, so
// that the next pod pulls it. A node that is down must not hold up the push.
func (k *keeper) forgetImage(name string) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
		defer cancel()
		if err := k.runInNode(ctx, []string{"kelp-kube", "image-rm"}, imagereport.NamesFormat.Input([]string{name}), io.Discard); err != nil {
			k.log.Printf("remove the nodes' old %s: %v", name, err)
		}
	}()
	select {
	case <-done:
	case <-time.After(5 * time.Second):
	}
}

// runInNode runs a command. The node's logs say why one has failed.
func (k *keeper) runInNode(ctx context.Context, args []string, input io.Reader, output io.Writer) error {
	node, err := k.dialShell(ctx)
	if err != nil {
		return err
	}
	code, err := shell.Run(ctx, node, shell.Request{Args: args}, shell.Streams{Stdin: input, Stdout: output, Stderr: io.Discard})
	if err == nil && code != 0 {
		err = fmt.Errorf("%s ended with status %d", args[0], code)
	}
	return err
}
