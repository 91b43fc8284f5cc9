package cluster

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"kelp/internal/lockfile"
	"kelp/internal/state"
)

// sweep removes the folders that killed commands have left in the home's Temp.
// Each has a lock beside it, which its command holds.
func sweep(ctx context.Context, home state.Home, p Progress) {
	entries, _ := os.ReadDir(home.Temp())
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), lockfile.Beside) {
			if lock, err := lockfile.Try(filepath.Join(home.Temp(), entry.Name()), lockfile.Exclusive); err == nil {
				removeLocked(ctx, lock, p)
			}
		}
	}
}

// removeLocked removes the folder that lock is beside, and then the lock.
func removeLocked(ctx context.Context, lock *os.File, p Progress) {
	defer lock.Close()
	dir := strings.TrimSuffix(lock.Name(), lockfile.Beside)
	err := removeAsOwner(ctx, dir)
	if err == nil {
		err = os.Remove(lock.Name())
	}
	if err != nil {
		p.Note(fmt.Sprintf("remove %s: %v", dir, err))
	}
}

// fullDiskNotes explains a cluster whose disk is so full that pods are evicted.
func fullDiskNotes(c state.Cluster) []string {
	const evictBelow = 256 << 20
	var disk unix.Statfs_t
	if unix.Statfs(c.Dir(), &disk) != nil || disk.Blocks == 0 || disk.Bavail*uint64(disk.Frsize) >= evictBelow {
		return nil
	}
	return []string{fmt.Sprintf("the disk of %s is full, with %d MiB free, so pods are evicted and etcd may refuse writes; free some space, and the cluster recovers by itself",
		c.Home, disk.Bavail*uint64(disk.Frsize)>>20)}
}
