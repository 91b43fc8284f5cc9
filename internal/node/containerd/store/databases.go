package store

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/containerd/containerd/v2/core/snapshots/storage"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"

	"kelp/internal/node/boltfile"
)

// CheckFiles runs before containerd opens its databases. It removes those that
// containerd would panic on, and whatever would stand in the way of new ones.
// Open then rebuilds what it can.
func (s *Store) CheckFiles(ctx context.Context) error {
	layerDB := filepath.Join(s.snapshotterRoot(), "metadata.db")
	for _, db := range []struct{ file, serves, pattern string }{
		// The snapshotters' records mean nothing without the main ones.
		{s.mainDB(), s.blobsFolder(), filepath.Join(s.Root, "io.containerd.snapshotter.v1.*", "metadata.db")},
		{layerDB, filepath.Join(s.snapshotFolders(), "[0-9]*"), layerDB},
	} {
		cause, err := damageOf(db.file)
		if err != nil {
			return err
		} else if cause == "" {
			continue
		}
		if s.PodsRun {
			return fmt.Errorf("%s %s; run kelp down, and kelp up rebuilds it", db.file, cause)
		}
		// Without data, this is a first start, or one that was cut short.
		if data, _ := filepath.Glob(db.serves); len(data) > 0 && !s.lostRecords {
			log.G(ctx).Warnf("repair: %s %s, so it is rebuilt", db.file, cause)
			s.lostRecords = db.file == s.mainDB()
		}
		dependants, _ := filepath.Glob(db.pattern)
		if err := removeAll(append(dependants, db.file)...); err != nil {
			return err
		}
	}
	// No download outlives containerd, and after a power cut it may have holes.
	// The ID is written unsynced, and CRI's status fails if it is cut short.
	ids, _ := filepath.Glob(filepath.Join(s.Root, "*introspection*", "uuid"))
	ids = slices.DeleteFunc(ids, func(file string) bool { return hasSize(file, int64(len("01234567-0123-0123-0123-0123456789ab"))) })
	if err := removeAll(append(ids, filepath.Join(s.contentRoot(), "ingest"))...); err != nil {
		return err
	}
	return s.removeStrayFolders(ctx, layerDB)
}

// damageOf says what is wrong with a database, or "" if nothing is.
func damageOf(file string) (cause string, _ error) {
	err := boltfile.Check(file)
	if damage, ok := errors.AsType[boltfile.Damage](err); ok {
		return string(damage), nil
	}
	return "", err
}

// removeStrayFolders removes the snapshots' folders that have no record.
// Upstream names a folder before it records it, and after a crash between the
// two it fails to give that name to the next.
func (s *Store) removeStrayFolders(ctx context.Context, file string) error {
	folders, err := filepath.Glob(filepath.Join(s.snapshotFolders(), "*"))
	if err != nil || len(folders) == 0 {
		return err
	}
	db, err := storage.NewMetaStore(file)
	if err != nil {
		return err
	}
	defer db.Close()
	var known map[string]string
	if err := db.WithTransaction(ctx, false, func(ctx context.Context) (err error) {
		known, err = storage.IDMap(ctx)
		return err
	}); err != nil && !errdefs.IsNotFound(err) {
		return fmt.Errorf("read %s: %w", file, err)
	}
	return removeAll(slices.DeleteFunc(folders, func(dir string) bool { return known[filepath.Base(dir)] != "" })...)
}

func removeAll(paths ...string) error {
	for _, path := range paths {
		if err := os.RemoveAll(path); err != nil {
			return err
		}
	}
	return nil
}

func hasSize(file string, size int64) bool {
	info, err := os.Stat(file)
	return err == nil && info.Size() == size
}
