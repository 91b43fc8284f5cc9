package cluster

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"kelp/internal/host/probe"
	"kelp/internal/host/sandbox/userns"
	"kelp/internal/host/scratch"
	"kelp/internal/host/state"
	"kelp/internal/sys/atomicfile"
	"kelp/internal/sys/untrusted"
)

// RemoveEntry is the first argument of a process that must call Remove.
const RemoveEntry = "internal-remove"

// sweep removes the scratch folders that killed commands have left. Deleted
// clusters may be large, and are left to the next delete.
func sweep(ctx context.Context, home state.Home, p Progress) {
	for f := range scratch.Abandoned(home.Temp()) {
		if strings.HasPrefix(f.Purpose, trashPrefix) || ctx.Err() != nil {
			f.Lock.Close()
		} else if err := removeScratch(ctx, f); err != nil {
			p.Note(err.Error())
		}
	}
}

// emptyTrash removes all scratch folders that no command uses. It fails only for
// what is left of c: another cluster's remains must not stand in the way of
// every later delete.
func emptyTrash(ctx context.Context, c state.Cluster, p Progress) error {
	var errs []error
	for f := range scratch.Abandoned(c.Home.Temp()) {
		err := removeScratch(ctx, f)
		if errors.Is(err, errCutShort) {
			err = fmt.Errorf("%w; run kelp delete again to finish", err)
		}
		if f.Purpose == trashPrefix+c.Name || ctx.Err() != nil {
			errs = append(errs, err)
		} else if err != nil {
			p.Note(err.Error())
		}
	}
	return errors.Join(errs...)
}

func removeScratch(ctx context.Context, f scratch.Folder) error {
	if err := f.Remove(func(dir string) error { return removeAsOwner(ctx, dir) }); err != nil {
		return fmt.Errorf("remove %s: %w", f.Path, err)
	}
	// A power cut must not bring back a deleted cluster's keys and data.
	return atomicfile.SyncDir(filepath.Dir(f.Path))
}

// errCutShort means that a removal met no obstacle, so another would finish it.
var errCutShort = errors.New("it was cut short")

// removeAsOwner removes dir from a user namespace, which can remove the files of
// subordinate IDs and of any mode.
func removeAsOwner(ctx context.Context, dir string) error {
	var stderr bytes.Buffer
	cmd := userns.Command(RemoveEntry, dir)
	cmd.Stderr = &stderr
	if err := userns.Start(cmd, probe.GrantedIDs(ctx)); err != nil {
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
		if err := refuseMounts(dir); err != nil {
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
