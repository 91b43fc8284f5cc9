package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"kelp/internal/contract/snapshot"
	"kelp/internal/host/hostfiles"
	"kelp/internal/host/state"
	"kelp/internal/sys/subpath"
	"kelp/internal/sys/version"
)

// A Store keeps what fill writes, but only if fill succeeds.
type Store func(fill func(io.Writer) error) error

// SaveSnapshot gives a snapshot of the running cluster to the store of file.
func SaveSnapshot(ctx context.Context, c state.Cluster, file string, store Store, parts snapshot.Parts, p DetailedProgress) error {
	record, err := load(c)
	if err != nil {
		return err
	}
	if record.Role().IsWorker() {
		return fmt.Errorf("%q is a worker; save the snapshot on a control-plane node's host", c.Name)
	}
	status, err := liveStatus(ctx, c)
	if err != nil {
		return err
	}
	// The manifest must name the Kubernetes that wrote the objects.
	if status.Version != version.Kelp {
		return fmt.Errorf("the cluster runs kelp %s, and this is %s; save it with that one, or run %s and %s first", status.Version, version.Kelp, Command(c, "down"), Command(c, "up"))
	}
	manifest := snapshot.Manifest{
		Created: time.Now().UTC().Truncate(time.Second), Kelp: version.Kelp, Kubernetes: version.Kubernetes,
		Node: c.NodeName(record), MachineID: record.Node.MachineID, Addresses: record.Addresses, Config: status.Config,
		Parts: parts, Architecture: runtime.GOARCH, SingleID: record.Node.IDs.Single(),
	}
	var s *snapshot.Summary
	fromNode := &metered{ctx: ctx}
	if err := fromNode.during(p, "Saving "+file, func() error {
		return store(func(w io.Writer) (err error) {
			s, err = capture(ctx, c, manifest, fromNode, w)
			return err
		})
	}); err != nil {
		return fmt.Errorf("save %s: %w", file, err)
	}
	if others := strings.Join(s.OtherNodes, ", "); others != "" {
		p.Note(fmt.Sprintf("the snapshot restores as the node %s alone, and has no volumes of %s", s.Node, others))
	}
	if !parts.Volumes && s.Claims > 0 {
		p.Note(fmt.Sprintf("the files of the claims (%d) are not in the snapshot, as --volumes=false asks", s.Claims))
	}
	if !parts.Images && len(s.LoadedImages) > 0 {
		p.Note(fmt.Sprintf("the loaded images (%d) are not in the snapshot, as --images=false asks", len(s.LoadedImages)))
	}
	if folder := status.Config.Storage.SharedFolder; folder != "" {
		p.Note(fmt.Sprintf("the files of shared volumes are not in the snapshot; they stay in %s", hostfiles.SharedVolumes(folder)))
	}
	if tags, _ := c.Registry().Tags(); len(tags) > 0 {
		p.Note(fmt.Sprintf("the images in the cluster's registry (%d) are not in the snapshot; push them again after a restore", len(tags)))
	}
	for _, warning := range s.Warnings {
		p.Note(warning)
	}
	return nil
}

// CheckDestination fails if a snapshot or an archive should not be saved as file.
func CheckDestination(home state.Home, file string) error {
	if info, err := os.Lstat(file); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s exists and is not a regular file; name the file to write", file)
	}
	real := func(path string) string {
		path, _ = filepath.Abs(path)
		path, _ = filepath.EvalSymlinks(path) // A missing folder is reported when it is written to.
		return path
	}
	if subpath.Within(real(filepath.Dir(file)), real(string(home))) {
		return fmt.Errorf("%s is in kelp's state folder, and could go with the cluster; save it elsewhere", file)
	}
	return nil
}

// capture writes a snapshot of what the node sends, which it reads through fromNode.
func capture(ctx context.Context, c state.Cluster, m snapshot.Manifest, fromNode *metered, w io.Writer) (*snapshot.Summary, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	output, toHost := io.Pipe()
	defer output.Close()
	fromNode.r = output
	go func() {
		toHost.CloseWithError(runKube(ctx, c, "snapshot", snapshot.PartsFormat.Input(m.Parts), toHost))
	}()
	s, err := snapshot.Write(w, m, fromNode)
	if err != nil {
		return nil, err
	}
	// The command's own verdict comes after its output.
	if n, err := io.CopyN(io.Discard, fromNode, 1); n > 0 {
		return nil, errors.New("the node went on after the snapshot's end")
	} else if !errors.Is(err, io.EOF) {
		return nil, err
	}
	return s, nil
}
