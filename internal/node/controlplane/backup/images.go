package backup

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"kelp/internal/contract/plan"
	"kelp/internal/contract/snapshot"
	"kelp/internal/node/containerd/image"
	"kelp/internal/sys/atomicfile"
	"kelp/internal/sys/ready"
)

// RestoreImages loads a restored node's images. On any other node it does nothing.
// Call it before the kubelet starts, which would pull whatever has their names.
func RestoreImages(ctx context.Context, n *plan.Node, supervisor *ready.Pipe) error {
	archive, err := os.Open(snapshot.PendingImages)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer archive.Close()
	supervisor.Waiting("the snapshot's images to be loaded")
	// A node that joins has only the images that were its own.
	if _, err := image.Load(ctx, n, archive, "", image.Now(n.Role.HasJoined())); err != nil {
		return fmt.Errorf("load the snapshot's images: %w; to start without them, remove %s", err, n.Folder.OnHost(snapshot.PendingImages))
	}
	if err := os.Remove(snapshot.PendingImages); err != nil {
		return err
	}
	// If a power cut brought it back, it would undo later loads.
	return atomicfile.SyncDir(filepath.Dir(snapshot.PendingImages))
}
