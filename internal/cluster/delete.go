package cluster

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"kelp/internal/host"
	"kelp/internal/kubeconfig"
	"kelp/internal/mount"
	"kelp/internal/payload"
	"kelp/internal/state"
	"kelp/internal/userns"
)

// RemoveEntry is the first argument of a process that must call Remove.
const RemoveEntry = "internal-remove"

const trashPrefix = "deleted-"

// Delete stops the cluster and removes it, with its context in the user's
// kubeconfig. It also finishes any delete that was cut short.
func Delete(ctx context.Context, c state.Cluster, p Progress) error {
	if _, err := c.Load(); errors.Is(err, state.ErrNewer) {
		return err
	}
	// The service would make the cluster anew at the next boot.
	if HasService(c) {
		if _, err := UninstallService(ctx, c, p); err != nil {
			return err
		}
	}
	done := p.Step("Deleting the cluster")
	if _, err := os.Lstat(c.Dir()); err == nil {
		if err := discard(ctx, c, p); err != nil {
			return err
		}
	}
	if err := emptyTrash(ctx, c.Home); err != nil {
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

func emptyTrash(ctx context.Context, home state.Home) error {
	entries, _ := os.ReadDir(home.Temp())
	var errs []error
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), trashPrefix) {
			continue
		}
		dir := filepath.Join(home.Temp(), entry.Name())
		if err := removeAsOwner(ctx, dir); err != nil {
			errs = append(errs, fmt.Errorf("remove %s: %w", dir, err))
		}
	}
	return errors.Join(errs...)
}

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
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = cmd.Process.Kill() })()
	if err := cmd.Wait(); ctx.Err() != nil {
		return fmt.Errorf("%w; run kelp delete again to finish", context.Cause(ctx))
	} else if err != nil {
		return fmt.Errorf("%s; if your subordinate IDs have changed, ask the admin to remove it", bytes.TrimSpace(stderr.Bytes()))
	}
	return nil
}

// Remove removes dir, following neither links nor mounts.
func Remove(dir string) error {
	if info, err := os.Lstat(dir); err == nil && info.IsDir() {
		if err := refuseMounts(dir); err != nil {
			return err
		}
	}
	return os.RemoveAll(dir)
}
