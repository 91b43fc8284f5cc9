package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"kelp/internal/contract/config"
	"kelp/internal/contract/snapshot"
	"kelp/internal/host/hostfiles"
	"kelp/internal/host/snapshots"
	"kelp/internal/host/state"
	"kelp/internal/sys/subpath"
	"kelp/internal/sys/version"
)

// A Store keeps what fill writes, but only if fill succeeds.
type Store func(fill func(io.Writer) error) error

// SaveSnapshot gives a snapshot of the running cluster to the store of file.
func SaveSnapshot(ctx context.Context, c state.Cluster, file string, store Store, request snapshot.Request, p DetailedProgress) error {
	s, err := saveRunning(ctx, c, file, store, request, p)
	if err != nil && snapshot.FailedPart(err) != "" {
		return fmt.Errorf("%w; --skip-node %s saves without that node", err, snapshot.FailedPart(err))
	} else if err != nil {
		return err
	}
	file, _ = filepath.Abs(file) // It is only for kelp status.
	if err := snapshots.Update(ctx, c, func(h *snapshots.History) { h.Add(snapshots.NewSaved(file, snapshots.Command, s.Unanswered)) }); err != nil {
		p.Note(fmt.Sprintf("the snapshot is saved, but kelp status will not show it: %v", err))
	}
	return nil
}

func saveRunning(ctx context.Context, c state.Cluster, file string, store Store, request snapshot.Request, p DetailedProgress) (*snapshot.Summary, error) {
	record, err := load(c)
	if err != nil {
		return nil, err
	}
	if record.Role().IsWorker() {
		return nil, fmt.Errorf("%q is a worker; save the snapshot on a control-plane node's host", c.Name)
	}
	status, err := liveStatus(ctx, c)
	if err != nil {
		return nil, err
	}
	// The manifest must name the Kubernetes that wrote the objects.
	if status.Version != version.Kelp {
		return nil, fmt.Errorf("the cluster runs kelp %s, and this is %s; save it with that one, or run %s and %s first", status.Version, version.Kelp, Command(c, "down"), Command(c, "up"))
	}
	if request.Images && status.Config.Registry.Enabled {
		if err := client(c).CatchUpRegistry(ctx); err != nil && ctx.Err() == nil {
			p.Note(err.Error())
		}
	}
	var s *snapshot.Summary
	fromNode := &metered{ctx: ctx}
	if err := fromNode.during(p, "Saving "+file, func() error {
		return store(func(w io.Writer) (err error) {
			s, err = capture(ctx, c, newManifest(c, record, status.Config, request.Parts), fromNode, w, func(ctx context.Context, toHost io.Writer) error {
				return runKube(ctx, c, "snapshot", snapshot.RequestFormat.Input(request), toHost)
			})
			return err
		})
	}); err != nil {
		return nil, fmt.Errorf("save %s: %w", file, err)
	}
	noteSaved(c, s, p)
	return s, nil
}

func newManifest(c state.Cluster, r *state.Record, cfg config.Config, parts snapshot.Parts) snapshot.Manifest {
	return snapshot.Manifest{
		Created: time.Now().UTC().Truncate(time.Second), Kelp: version.Kelp, Kubernetes: version.Kubernetes,
		Node: c.NodeName(r), MachineID: r.Node.MachineID, Addresses: r.Addresses, Config: cfg,
		Parts: parts, Architecture: runtime.GOARCH, SingleID: r.Node.IDs.Single(),
	}
}

// noteSaved says what a snapshot lacks.
func noteSaved(c state.Cluster, s *snapshot.Summary, p Progress) {
	if others := s.Unsaved(); len(others) > 0 {
		p.Note(fmt.Sprintf("the snapshot has no volumes of %s, and restores without those nodes", strings.Join(others, ", ")))
	}
	claims, images := s.Claims, len(s.LoadedImages)
	for _, part := range s.Others {
		claims, images = claims+part.Claims, images+len(part.LoadedImages)
	}
	if !s.Volumes && claims > 0 {
		p.Note(fmt.Sprintf("the files of the claims (%d) are not in the snapshot, as --volumes=false asks", claims))
	}
	if !s.Images && images > 0 {
		p.Note(fmt.Sprintf("the loaded images (%d) are not in the snapshot, as --images=false asks", images))
	}
	if tags, _ := c.Registry().Tags(); !s.Images && len(tags) > 0 {
		p.Note(fmt.Sprintf("the images in the cluster's registry (%d) are not in the snapshot, as --images=false asks", len(tags)))
	}
	if folder := s.Config.Storage.SharedFolder; folder != "" {
		p.Note(fmt.Sprintf("the files of shared volumes are not in the snapshot; they stay in %s", hostfiles.SharedVolumes(folder)))
	}
	noteAll(p, warningsOf(s))
}

// warningsOf lists the warnings of all of a snapshot's nodes.
func warningsOf(s *snapshot.Summary) []string {
	all := slices.Clone(s.Warnings)
	for _, name := range s.Saved() {
		for _, warning := range s.Others[name].Warnings {
			all = append(all, fmt.Sprintf("node %s: %s", name, warning))
		}
	}
	return all
}

// realPath follows the links in the part of a path that exists.
func realPath(path string) string {
	path, _ = filepath.Abs(path)
	if real, err := filepath.EvalSymlinks(path); err == nil || path == filepath.Dir(path) {
		return real
	}
	return filepath.Join(realPath(filepath.Dir(path)), filepath.Base(path))
}

// CheckDestination fails if a snapshot or an archive should not be saved as file.
func CheckDestination(home state.Home, file string) error {
	if info, err := os.Lstat(file); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s exists and is not a regular file; name the file to write", file)
	}
	if subpath.Within(realPath(filepath.Dir(file)), realPath(string(home))) {
		return fmt.Errorf("%s is in kelp's state folder, and could go with the cluster; save it elsewhere", file)
	}
	return nil
}

// capture writes a snapshot of what pack sends, which it reads through fromNode.
func capture(ctx context.Context, c state.Cluster, m snapshot.Manifest, fromNode *metered, w io.Writer, pack func(context.Context, io.Writer) error) (*snapshot.Summary, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	output, toHost := io.Pipe()
	defer output.Close()
	fromNode.r = output
	registry := func(write snapshot.FileWriter) error { return c.Registry().Export(ctx, write) }
	if !m.Images {
		registry = nil
	}
	// The nodes pause their containers, so they are asked only once the registry is written.
	s, err := snapshot.Write(sparing(w, c.Home), m, &lazy{Reader: fromNode, begin: func() {
		go func() { toHost.CloseWithError(pack(ctx, toHost)) }()
	}}, registry)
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

// lazy is a reader that calls begin before its first read.
type lazy struct {
	io.Reader
	begin func()
	once  sync.Once
}

func (l *lazy) Read(p []byte) (int, error) {
	l.once.Do(l.begin)
	return l.Reader.Read(p)
}
