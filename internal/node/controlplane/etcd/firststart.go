package etcd

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/wal"

	"kelp/internal/sys/atomicfile"
)

// firstStartFile is in etcd's folder from before its first start until it is ready,
// and so only while it has acknowledged nothing.
const firstStartFile = "unborn"

// beginFirstStart clears away a first start that was cut short. etcd creates its log
// before it writes itself there as a member, and with a log that has no members
// it waits for ever.
func beginFirstStart(dir string) error {
	mark := filepath.Join(dir, firstStartFile)
	if _, err := os.Lstat(mark); err == nil {
		return os.RemoveAll(datadir.ToMemberDir(dir))
	} else if wal.Exist(datadir.ToWALDir(dir)) {
		return nil
	}
	return atomicfile.Write(mark, nil, 0o600)
}

// endFirstStart must return before the first write.
func endFirstStart(dir string) error {
	if err := os.Remove(filepath.Join(dir, firstStartFile)); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return atomicfile.SyncDir(dir)
}
