// Package etcdcheck reads a stopped etcd's files before it starts on them. Left
// to itself, etcd takes a lost folder for a new cluster and a short log for a
// whole one, and panics or waits for ever on most other damage.
package etcdcheck

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"go.etcd.io/bbolt"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/schema"
	"go.etcd.io/etcd/server/v3/storage/wal"

	"kelp/internal/node/boltfile"
)

// Damage is a file or folder without which etcd would lose writes.
type Damage struct {
	Path string
	// Fault completes a sentence about Path, as "is missing" does.
	Fault string
}

func (d *Damage) Error() string { return d.Path + " " + d.Fault }

const (
	missing  = "is missing"
	empty    = "is empty"
	cutShort = "is cut short"
)

func unreadable(path string, err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return &Damage{path, missing}
	}
	return &Damage{path, fmt.Sprintf("cannot be read (%v)", err)}
}

// Member returns a *Damage unless the data folder dir has all that its etcd has
// acknowledged. If it has never served, there need be nothing there.
func Member(dir string, hasServed bool) error {
	logDir, dbFile := datadir.ToWALDir(dir), datadir.ToBackendFileName(dir)
	if !hasServed && !wal.Exist(logDir) {
		// etcd creates its database a moment before its log.
		if db, _ := readDatabase(dbFile); db.applied == 0 {
			return nil
		}
	}
	for _, folder := range []string{dir, datadir.ToMemberDir(dir), datadir.ToSnapDir(dir), logDir} {
		if _, err := os.Stat(folder); err != nil {
			return unreadable(folder, err)
		}
	}
	db, err := readDatabase(dbFile)
	if err != nil {
		return err
	}
	log, err := readLog(logDir)
	if err != nil {
		return err
	}
	// One of several members may apply entries before it has logged them.
	if db.applied > max(log.last, log.snapshot) && (db.members == 1 || log.sealed || log.bare) {
		if log.sealed {
			return &Damage{logDir, "lacks the file that follows " + filepath.Base(log.tail)}
		}
		return &Damage{log.tail, "ends before the last writes"}
	}
	if db.applied < log.snapshot {
		// A leader has sent a whole database, which etcd is yet to put in place.
		if _, err := readDatabase(filepath.Join(datadir.ToSnapDir(dir), fmt.Sprintf("%016x.snap.db", log.snapshot))); err != nil {
			return &Damage{dbFile, "lacks writes that the log no longer has"}
		}
	}
	if log.lostPadding {
		// Or else a write that a crash tears at its end would pass for a cut.
		return os.Truncate(log.tail, wal.SegmentSizeBytes)
	}
	return nil
}

// Database returns a *Damage unless file is a whole database, or a snapshot of one.
func Database(file string) error {
	_, err := readDatabase(file)
	return err
}

type database struct {
	// applied is the index of the last entry of the log that it has.
	applied uint64
	members int
}

func readDatabase(file string) (found database, _ error) {
	err := boltfile.View(file, func(tx *bbolt.Tx) error {
		if meta := tx.Bucket(schema.Meta.Name()); meta != nil {
			if index := meta.Get(schema.MetaConsistentIndexKeyName); len(index) == 8 {
				found.applied = binary.BigEndian.Uint64(index)
			}
		}
		if members := tx.Bucket(schema.Members.Name()); members != nil {
			return members.ForEach(func(_, _ []byte) error { found.members++; return nil })
		}
		return nil
	})
	if damage, ok := errors.AsType[boltfile.Damage](err); ok {
		return found, &Damage{file, string(damage)}
	} else if err != nil {
		return found, unreadable(file, err)
	}
	return found, nil
}
