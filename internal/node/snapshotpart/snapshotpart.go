// Package snapshotpart reads a running node's images and volumes for a snapshot.
package snapshotpart

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"time"

	"github.com/containerd/containerd/v2/core/images"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/contract/snapshot"
	"kelp/internal/contract/snapshotpack"
	"kelp/internal/node/containerd/image"
	"kelp/internal/node/runtime/monitor"
	"kelp/internal/node/runtime/podusers"
	"kelp/internal/sys/lockfile"
)

// Write writes the part that another node has asked this one for.
func Write(ctx context.Context, n *plan.Node, request snapshot.Request, w io.Writer) error {
	out := bufio.NewWriterSize(w, 64<<10)
	p := snapshotpack.NewPacker(out, nodefs.Var)
	p.Report.Machine = snapshot.Machine{Architecture: runtime.GOARCH, SingleID: n.SingleID()}
	if _, err := Images(ctx, request, p); err != nil {
		return err
	}
	if err := Volumes(ctx, request.Parts, p); err != nil {
		return err
	}
	return errors.Join(p.Close(), out.Flush())
}

// listTime is how long containerd may take to list its images.
const listTime = 30 * time.Second

// Images writes the loaded images that the snapshot lacks, if it is to have any. It
// returns their digests by name.
func Images(ctx context.Context, request snapshot.Request, p *snapshotpack.Packer) (map[string]string, error) {
	listing, cancel := context.WithTimeout(ctx, listTime)
	defer cancel()
	loaded, err := image.Loaded(listing)
	loaded = slices.DeleteFunc(loaded, func(img images.Image) bool { return request.Saved[img.Name] == img.Target.Digest.String() })
	digests := map[string]string{}
	for _, img := range loaded {
		p.Report.LoadedImages, digests[img.Name] = append(p.Report.LoadedImages, img.Name), img.Target.Digest.String()
	}
	if err == nil && request.Images && len(loaded) > 0 {
		err = image.Export(ctx, loaded, p.ImageFile)
	}
	// The objects matter more than the names of images that are left out.
	if err != nil && request.Images {
		return nil, fmt.Errorf("read the loaded images: %w; add --images=false to save without them", err)
	}
	return digests, nil
}

// Volumes writes the volumes, or the claims as empty folders.
func Volumes(ctx context.Context, parts snapshot.Parts, p *snapshotpack.Packer) (err error) {
	if parts.Volumes {
		err = packPaused(ctx, p)
	} else {
		err = p.EmptyClaims()
	}
	if err != nil {
		return fmt.Errorf("read the volumes: %w", err)
	}
	return nil
}

func packPaused(ctx context.Context, p *snapshotpack.Packer) (err error) {
	// Another save would let the containers go on too soon.
	lock, err := lockfile.Wait(ctx, nodefs.Run+"/snapshot.lock", lockfile.Exclusive)
	if err != nil {
		return err
	}
	defer lock.Close()
	resume, err := monitor.Pause(ctx, nodefs.MonitorSocket, nodefs.Bundles)
	if err != nil {
		return fmt.Errorf("pause their containers: %w", err)
	}
	defer func() { err = errors.Join(err, resume()) }()
	since := time.Now()
	shifted, err := podusers.ShiftedVolumes()
	if err != nil {
		return err
	}
	return p.Volumes(shifted, since)
}
