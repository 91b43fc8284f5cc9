package cluster

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"kelp/internal/host"
	"kelp/internal/kubeconfig"
	"kelp/internal/lockfile"
	"kelp/internal/mount"
	"kelp/internal/payload"
	"kelp/internal/state"
	"kelp/internal/untrusted"
	"kelp/internal/userns"
)

// RemoveEntry is the first argument of a process that must call Remove.
const RemoveEntry = "internal-remove"

const trashPrefix = "deleted-"

// Delete stops the cluster and removes it, with its context in the user's
// kubeconfig. It also finishes any delete that was cut short.
func Delete(ctx context.Context, c state.Cluster, p Progress) error {
	record, err := c.Load()
	if errors.Is(err, state.ErrNewer) {
		return err
	}
	// The service would make the cluster anew at the next boot.
	if HasService(c) {
		if _, err := UninstallService(ctx, c, p); err != nil {
			return err
		}
	}
	done := p.Step("Deleting the " + record.Noun())
	if record != nil && (!lockfile.Held(c.Node().Lock()) || CheckRunning(ctx, c) == nil) {
		// While it still runs, so that etcd has the votes to let it go.
		leave(ctx, c, record, p)
	}
	if err := atOnce(c.Siblings(), func(s state.Cluster) error { return discard(ctx, s, p) }); err != nil {
		return err
	}
	if _, err := os.Lstat(c.Dir()); err == nil {
		if err := discard(ctx, c, p); err != nil {
			return err
		}
	}
	sweep(ctx, c.Home, p)
	if err := emptyTrash(ctx, c, p); err != nil {
		return err
	}
	if left, err := c.Home.Clusters(); err == nil && len(left) == 0 {
		if err := payload.Prune(ctx, c.Home.Payloads()); err != nil {
			return err
		}
	}
	done()
	return nil
}

// discard moves the cluster to the trash in one step, so that a crash leaves it
// whole or gone.
func discard(ctx context.Context, c state.Cluster, p Progress) error {
	if err := refuseMounts(c.Dir()); err != nil {
		return err
	}
	lock, err := seize(ctx, c, client(c).StopNow, p)
	if err != nil {
		return err
	}
	defer lock.Close()
	// A damaged record must not keep a cluster from being deleted.
	if record, err := c.Load(); err != nil {
		p.Note(fmt.Sprintf("the cluster's record is damaged, so its context stays in your kubeconfig; remove it with kubectl config delete-context %s", c.Context()))
	} else if record != nil {
		for _, path := range record.Kubeconfigs {
			if err := kubeconfig.Remove(ctx, path, kubeconfig.Entry{Name: c.Context(), CA: record.CA}); err != nil {
				p.Note(fmt.Sprintf("the context %s stays: %v", c.Context(), err))
			}
		}
	}
	if err := os.MkdirAll(c.Home.Temp(), 0o700); err != nil {
		return err
	}
	return os.Rename(c.Dir(), filepath.Join(c.Home.Temp(), trashPrefix+c.Name+"-"+rand.Text()[:8]))
}

// refuseMounts fails if the host has mounted anything in dir. The node's own
// mounts are in its namespace and never show here.
func refuseMounts(dir string) error {
	points, err := mount.Below(dir)
	if err == nil && len(points) > 0 {
		err = fmt.Errorf("%s is a mount point, and kelp deletes nothing through a mount; unmount it first", points[0])
	}
	return err
}

// emptyTrash fails only for what is left of c. Another cluster's remains must
// not stand in the way of every later delete.
func emptyTrash(ctx context.Context, c state.Cluster, p Progress) error {
	entries, _ := os.ReadDir(c.Home.Temp())
	var errs []error
	for _, entry := range entries {
		name, ok := strings.CutPrefix(entry.Name(), trashPrefix)
		if !ok {
			continue
		}
		dir := filepath.Join(c.Home.Temp(), entry.Name())
		err := removeAsOwner(ctx, dir)
		if err == nil {
			continue
		}
		if errors.Is(err, errCutShort) {
			err = fmt.Errorf("%w; run kelp delete again to finish", err)
		}
		err = fmt.Errorf("remove %s: %w", dir, err)
		if name[:max(strings.LastIndexByte(name, '-'), 0)] == c.Name || ctx.Err() != nil {
			errs = append(errs, err)
		} else {
			p.Note(err.Error())
		}
	}
	return errors.Join(errs...)
}

// errCutShort means that a removal met no obstacle, so another would finish it.
var errCutShort = errors.New("it was cut short")

// removeAsOwner removes dir from a user namespace, which can remove the files of
// subordinate IDs and of any mode.
func removeAsOwner(ctx context.Context, dir string) error {
	var stderr bytes.Buffer
	cmd := userns.Command(RemoveEntry, dir)
	cmd.Stderr = &stderr
	if err := userns.Start(cmd, host.GrantedIDs(ctx)); err != nil {
		if Remove(dir) == nil {
			return nil
		}
		return explainLeftovers(dir, err)
	}
	defer context.AfterFunc(ctx, func() { _ = cmd.Process.Kill() })()
	if err := cmd.Wait(); ctx.Err() != nil {
		return fmt.Errorf("%w: %w", errCutShort, context.Cause(ctx))
	} else if err != nil && stderr.Len() == 0 {
		return fmt.Errorf("%w: %w", errCutShort, err)
	} else if err != nil {
		return explainLeftovers(dir, errors.New(untrusted.Text(strings.TrimSpace(stderr.String()))))
	}
	return nil
}

// Remove removes dir, following neither links nor mounts.
func Remove(dir string) error {
	if info, err := os.Lstat(dir); err == nil && info.IsDir() {
		// The child of a delete that was killed may be removing it too.
		if err := refuseMounts(dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	if os.RemoveAll(dir) == nil {
		return nil
	}
	// A file server, or a user with no namespace, heeds the modes of folders.
	if root, err := os.OpenRoot(dir); err == nil {
		defer root.Close()
		_ = fs.WalkDir(root.FS(), ".", func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				_ = root.Chmod(path, 0o700)
			}
			return nil
		})
	}
	return os.RemoveAll(dir)
}
