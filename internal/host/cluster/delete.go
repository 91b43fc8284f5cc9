package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"kelp/internal/host/hostfiles"
	"kelp/internal/host/kubeconfig"
	"kelp/internal/host/payload"
	"kelp/internal/host/scratch"
	"kelp/internal/host/state"
	"kelp/internal/sys/atomicfile"
	"kelp/internal/sys/mount"
)

// trashPrefix and a cluster's name are the purpose of its scratch folder, once it is deleted.
const trashPrefix = "deleted-"

// ToDelete returns c, or the further node of c that is named. It fails, before
// anything is changed, if that may not be deleted.
func ToDelete(c state.Cluster, node string) (state.Cluster, error) {
	siblings, _ := c.Siblings()
	if node != "" {
		siblings = append(siblings, homeWorkers(c)...)
		i := slices.IndexFunc(siblings, func(s state.Cluster) bool { return s.Name == node })
		if i < 0 {
			i = slices.IndexFunc(siblings, func(s state.Cluster) bool { return nodeNameOf(s) == node })
		}
		if i < 0 {
			return c, fmt.Errorf("--node: cluster %q has no further node %q on this host; %s lists them", c.Name, node, Command(c, "status"))
		}
		return siblings[i], refuseMounts(siblings[i].Dir())
	}
	record, err := c.Load()
	if errors.Is(err, state.ErrNewer) {
		return c, err
	}
	if parent := (state.Cluster{Home: c.Home, Name: record.Parent()}); parent.Name != "" && parent.Exists() {
		return c, fmt.Errorf("%q is no cluster, but a node of the cluster %q, so nothing was deleted; to delete that node, run %s", c.Name, parent.Name, deleteNodeCommand(parent, c.Name))
	}
	for _, each := range slices.Concat(siblings, WorkersToDelete(c), []state.Cluster{c}) {
		if err := cmp.Or(each.CheckOwn(), refuseMounts(each.Dir())); err != nil {
			return c, err
		}
	}
	return c, nil
}

// Delete stops what ToDelete has returned and removes it, with its context in
// the user's kubeconfig. It also finishes any delete that was cut short.
func Delete(ctx context.Context, c state.Cluster, p Progress) error {
	record, err := c.Load()
	if errors.Is(err, state.ErrNewer) {
		return err
	}
	stoppable := !c.Node().Locked() || CheckRunning(ctx, c) == nil
	if !stoppable {
		if err := elsewhere(c); err != nil && c.Node().Locked() {
			return err
		}
	}
	// The service would make the cluster anew at the next boot.
	if HasService(c) {
		killPods(ctx, c, p)
		if _, err := UninstallService(ctx, c, p); err != nil {
			return err
		}
	}
	done := p.Step("Deleting the " + record.Noun())
	// Before it leaves, after which it may know no other control-plane node.
	if err := discardWorkers(ctx, c, p); err != nil {
		return err
	}
	if stoppable {
		// While it still runs, so that etcd has the votes to let it go.
		leave(ctx, c, record, p)
	}
	if err := atOnce(siblingsOf(c, p), func(s state.Cluster) error { return discard(ctx, s, p) }); err != nil {
		return err
	}
	if _, err := os.Lstat(c.Dir()); err == nil {
		if err := discard(ctx, c, p); err != nil {
			return err
		}
	}
	if err := emptyTrash(ctx, c, p); err != nil {
		return err
	}
	if err := c.Home.ImageStore().Sweep(); err != nil {
		return err
	}
	if left, err := c.Home.Clusters(); err == nil && len(left) == 0 {
		if err := payload.Prune(ctx, c.Home.Payloads()); err != nil {
			return err
		}
	}
	done()
	if record != nil && !record.Role().IsWorker() && record.Config.Storage.SharedFolder != "" {
		dir := hostfiles.SharedVolumes(record.Config.Storage.SharedFolder)
		if left, _ := os.ReadDir(dir); len(left) > 0 {
			p.Note(fmt.Sprintf("the shared volumes in %s stay, since other clusters may use that folder", dir))
		}
	}
	return nil
}

// discard moves the cluster to the trash in one step, so that a crash leaves it
// whole or gone.
func discard(ctx context.Context, c state.Cluster, p Progress) error {
	lock, err := seize(ctx, c, client(c).StopNow, p)
	if err != nil {
		return err
	}
	defer lock.Close()
	// A damaged record must not keep a cluster from being deleted.
	if record, err := c.Load(); errors.Is(err, state.ErrNewer) {
		return err
	} else if err != nil {
		p.Note(fmt.Sprintf("the cluster's record is damaged, so its context stays in your kubeconfig; remove it with kubectl config delete-context %s", c.Context()))
	} else if record != nil {
		for _, path := range record.Kubeconfigs {
			if err := kubeconfig.Remove(ctx, path, kubeconfig.Entry{Name: c.Context(), CA: record.CA}); err != nil {
				p.Note(fmt.Sprintf("the context %s stays: %v", c.Context(), err))
			}
		}
	}
	trash, err := scratch.Name(c.Home.Temp(), trashPrefix+c.Name)
	if err != nil {
		return err
	}
	return atomicfile.Rename(c.Dir(), trash)
}

// refuseMounts fails if the host has mounted anything in dir. The node's own
// mounts are in its namespace and never show here.
func refuseMounts(dir string) error {
	points, err := mount.Below(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // The child of a delete that was killed may be removing it too.
	} else if err == nil && len(points) > 0 {
		err = fmt.Errorf("%s is a mount point, and kelp deletes nothing through a mount; unmount it first", points[0])
	}
	return err
}
