package cluster

import (
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"kelp/internal/contract/config"
	"kelp/internal/contract/pki"
	"kelp/internal/contract/plan"
	"kelp/internal/contract/snapshot"
	"kelp/internal/host/snapshots"
	"kelp/internal/host/state"
	"kelp/internal/host/stoppednode"
	"kelp/internal/sys/atomicfile"
	"kelp/internal/sys/version"
)

// needsWayBack reports whether a start would run a newer Kubernetes on a node's objects. r may be nil.
func needsWayBack(r *state.Record) bool {
	return r != nil && len(r.CA) > 0 && !r.Role().IsWorker() && version.Newer(version.Kubernetes, r.StoredKubernetes())
}

// PrepareUpgrade saves the snapshot that Up would save before an upgrade, so that the
// time which that takes need not count as the start's. It leaves all other faults to Up.
func PrepareUpgrade(ctx context.Context, c state.Cluster, o UpOptions, p Progress) error {
	if old, err := loadToStart(c, o); err != nil || !needsWayBack(old) || o.NoUpgradeSnapshot {
		return nil
	}
	lock, err := tryLock(c)
	if err != nil {
		return nil
	}
	defer lock.Close()
	s := &start{cluster: c, lock: lock, options: o, progress: silent{}}
	if s.mergeSettings(ctx) != nil {
		return nil
	}
	s.progress = p
	return s.saveWayBack(ctx)
}

// saveWayBack saves the data as the older Kubernetes left it, in a snapshot that the older kelp can restore.
func (s *start) saveWayBack(ctx context.Context) error {
	if !needsWayBack(s.old) {
		return nil
	}
	c, from := s.cluster, s.old.StoredKubernetes()
	if s.options.NoUpgradeSnapshot {
		s.progress.Note(fmt.Sprintf("Kubernetes goes from %s to %s with no snapshot, as --upgrade-snapshot=false asks", from, version.Kubernetes))
		return nil
	}
	err := saveStopped(ctx, c, s.old, s.config.Snapshots, s.progress)
	if err == nil || ctx.Err() != nil {
		return context.Cause(ctx)
	}
	// The message below says the same.
	_ = snapshots.Update(ctx, c, func(h *snapshots.History) { h.Fail(snapshots.Upgrade, err, time.Now()) })
	return fmt.Errorf("the snapshot before the upgrade from Kubernetes %s to %s cannot be saved, so the %s was not started, and is as it was: %w\n"+
		"Mend that, or set snapshots.folder to another folder. To upgrade with no way back, run %s", from, version.Kubernetes, s.old.Noun(), err, Command(c, "up --upgrade-snapshot=false"))
}

func saveStopped(ctx context.Context, c state.Cluster, r *state.Record, cfg config.Snapshots, p Progress) error {
	objects, err := stoppednode.Objects(c)
	if objects == nil {
		return err // A start refuses a node that has lost them.
	}
	defer objects.Close()
	info, err := objects.Stat()
	if err != nil {
		return err
	}
	// A start that fails again and again must not fill the disk.
	stored := fmt.Sprint(r.StoredKubernetes(), " ", info.Size(), " ", info.ModTime().UnixNano())
	if h := snapshots.Load(c); h.StoredData == stored && h.BeforeUpgrade != nil && h.BeforeUpgrade.IsThere() {
		return nil
	}
	if err := checkStoredKeys(c, r); err != nil {
		return err
	}
	workers, elsewhere, err := stoppedWorkers(c, r)
	if err != nil {
		return err
	}
	file, err := newSnapshotFile(c, cfg, "before-"+version.Kubernetes)
	if err != nil {
		return err
	}
	m := newManifest(c, r, r.Config, snapshot.Parts{Volumes: true, Images: true, AllNodes: true})
	m.Kubernetes = r.StoredKubernetes()
	// Only the first release recorded no version.
	if r.Kubernetes == "" {
		m.Format, m.Images = 1, false
	}

	done := p.Step("Saving a snapshot before the upgrade")
	var summary *snapshot.Summary
	if err := atomicfile.Stream(file, 0o600, func(w io.Writer) (err error) {
		summary, err = capture(ctx, c, m, &metered{ctx: ctx}, w, func(ctx context.Context, toHost io.Writer) error {
			return stoppednode.Pack(ctx, toHost, stoppednode.Node{Folder: c, Record: *r}, objects, workers, elsewhere)
		})
		return err
	}); err != nil {
		return err
	}
	saved := snapshots.NewSaved(file, snapshots.Upgrade, elsewhere)
	if err := snapshots.Update(ctx, c, func(h *snapshots.History) {
		h.Add(saved)
		h.BeforeUpgrade, h.StoredData = &saved, stored
	}); err != nil {
		return err
	}
	done()
	noteWayBack(file, summary, p)
	return nil
}

// checkStoredKeys refuses a damaged key, with which the snapshot could not be restored.
func checkStoredKeys(c state.Cluster, r *state.Record) error {
	data, err := os.OpenRoot(c.Node().Data())
	if err != nil {
		return err
	}
	defer data.Close()
	return pki.CheckKeys(data, &plan.Node{Role: r.Role(), Folder: folderOf(c)})
}

// stoppedWorkers returns the nodes that start with c, and names the cluster's other nodes.
func stoppedWorkers(c state.Cluster, r *state.Record) (workers []stoppednode.Node, elsewhere []string, _ error) {
	siblings, err := c.Siblings()
	if err != nil {
		return nil, nil, err
	}
	here := []string{c.NodeName(r)}
	for _, sibling := range siblings {
		record, err := load(sibling)
		if err != nil {
			return nil, nil, err
		}
		workers, here = append(workers, stoppednode.Node{Folder: sibling, Record: *record}), append(here, sibling.NodeName(record))
	}
	members, _ := c.Node().Peers().Load() // A node that has always been alone has none.
	for _, m := range members {
		if !slices.Contains(here, m.Name) {
			elsewhere = append(elsewhere, m.Name)
		}
	}
	return workers, elsewhere, nil
}

func noteWayBack(file string, s *snapshot.Summary, p Progress) {
	p.Note(fmt.Sprintf("the way back to Kubernetes %s is %s, which the earlier kelp can restore; delete it once you no longer need it", s.Kubernetes, file))
	if others := s.Unsaved(); len(others) > 0 {
		p.Note("that snapshot lacks the volumes of the nodes that joined with kelp join: " + strings.Join(others, ", "))
	}
	if s.Format == 1 {
		p.Note(fmt.Sprintf("the earlier kelp restores no images, and only the node %s; it puts any volumes of other nodes, or of /var/log and /var/tmp, in that node's %s", s.Node, s.Format1Folder()))
	}
	noteAll(p, warningsOf(s))
}
