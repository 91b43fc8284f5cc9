package cluster

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/config"
	"kelp/internal/contract/snapshot"
	"kelp/internal/host/snapshots"
	"kelp/internal/host/state"
	"kelp/internal/sys/atomicfile"
	"kelp/internal/sys/health"
	"kelp/internal/sys/subpath"
)

// makeSnapshotFolder returns the folder for the snapshots that kelp saves by itself.
func makeSnapshotFolder(c state.Cluster, cfg config.Snapshots) (string, error) {
	folder := cmp.Or(cfg.Folder, filepath.Join(c.Home.Snapshots(), c.Name))
	if home := realPath(string(c.Home)); subpath.Within(realPath(folder), home) && !subpath.Within(realPath(folder), realPath(c.Home.Snapshots())) {
		return "", fmt.Errorf("snapshots.folder: %s is in kelp's state folder, and could go with the cluster; name another", folder)
	}
	err := atomicfile.MkdirAll(folder, 0o700)
	if err == nil {
		err = unix.Access(folder, unix.W_OK|unix.X_OK)
	}
	if err != nil {
		return "", fmt.Errorf("snapshots.folder: cannot write in %s: %w", folder, err)
	}
	return folder, nil
}

// checkSnapshotFolder finds a fault in that of a new config now, and not at night.
func (s Settings) checkSnapshotFolder(c state.Cluster) error {
	if s.File == nil || s.File.Snapshots.Folder == "" {
		return nil
	}
	_, err := makeSnapshotFolder(c, s.File.Snapshots)
	return err
}

// newSnapshotFile returns a name that no other file has, even where hosts with clusters
// of one name share the folder and the schedule.
func newSnapshotFile(c state.Cluster, cfg config.Snapshots, label string) (string, error) {
	folder, err := makeSnapshotFolder(c, cfg)
	name := fmt.Sprintf("%s-%s-%s-%s.kelp", c.Name, label, time.Now().UTC().Format("20060102T150405Z"), strings.ToLower(rand.Text()[:6]))
	return filepath.Join(folder, name), err
}

// SaveScheduled saves the snapshot that the schedule wants, and deletes those that it
// no longer keeps. A node that fails does not keep the rest from being saved, but the
// result is then an error all the same.
func SaveScheduled(ctx context.Context, c state.Cluster, log io.Writer) error {
	status, err := liveStatus(ctx, c)
	// The schedule may have been removed just now.
	if err != nil || status.Config.Snapshots.Schedule == "" {
		return err
	}
	cfg, p := status.Config.Snapshots, logged{w: log}
	file, err := newSnapshotFile(c, cfg, "scheduled")
	if err != nil {
		return err
	}
	store := func(fill func(io.Writer) error) error { return atomicfile.Stream(file, 0o600, fill) }
	request := snapshot.Request{Parts: snapshot.Parts{Volumes: !cfg.SkipVolumes, Images: !cfg.SkipImages, AllNodes: true}, Partial: true}
	s, err := saveRunning(ctx, c, file, store, request, p)
	var fault error
	// A part that has failed cannot be taken out of the file, so the save begins again.
	for err != nil && snapshot.FailedPart(err) != "" && !slices.Contains(request.Skip, snapshot.FailedPart(err)) {
		fault, request.Skip = cmp.Or(fault, errors.Unwrap(err)), append(request.Skip, snapshot.FailedPart(err))
		s, err = saveRunning(ctx, c, file, store, request, p)
	}
	if err != nil {
		return err
	}
	lacks := s.Unanswered
	p.Note("saved " + file)
	// The new one is noted first, so that a crash leaves no file that is never deleted.
	if err := snapshots.Update(ctx, c, func(h *snapshots.History) { h.Add(snapshots.NewSaved(file, snapshots.Schedule, lacks)) }); err != nil {
		return err
	}
	var stuck error
	if err := snapshots.Update(ctx, c, func(h *snapshots.History) { stuck = h.Prune(cfg.Kept()) }); err != nil || stuck != nil {
		return fmt.Errorf("%s is saved, but the old snapshots cannot be deleted: %w", file, errors.Join(err, stuck))
	}
	if len(lacks) > 0 {
		return fmt.Errorf("%s is saved, but without %s: %w", file, strings.Join(lacks, ", "), cmp.Or(fault, errors.New("no answer came")))
	}
	return nil
}

// SnapshotStatus is what kelp status says of a node's snapshots.
type SnapshotStatus struct {
	Schedule string             `json:"schedule,omitempty"`
	Next     time.Time          `json:"next,omitzero"`
	Last     *snapshots.Saved   `json:"last,omitempty"`
	Failed   *snapshots.Failure `json:"failed,omitempty"`
}

func inspectSnapshots(c state.Cluster, r *state.Record) (s SnapshotStatus, _ health.Report) {
	if r.Role().IsWorker() {
		return s, health.Report{}
	}
	h, cfg := snapshots.Load(c), r.Config.Snapshots
	s = SnapshotStatus{Schedule: cfg.Schedule, Last: h.Last}
	if times, err := cfg.Times(); err == nil {
		if h.Since.IsZero() {
			h.Since = time.Now()
		}
		s.Next = h.Due(times).UTC()
	}
	switch f := h.Failed; {
	case f == nil:
	case f.Cause == snapshots.Schedule && cfg.Schedule != "":
		s.Failed = f
		return s, health.Warning("the last scheduled snapshot failed: %s", f.Error)
	case f.Cause == snapshots.Upgrade && needsWayBack(r):
		s.Failed = f
		return s, health.Warning("the snapshot before the upgrade failed: %s", f.Error)
	}
	return s, health.Report{}
}
