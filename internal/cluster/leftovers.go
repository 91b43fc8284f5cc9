package cluster

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"kelp/internal/lockfile"
	"kelp/internal/state"
)

// sweep removes the folders that killed commands have left in the home's Temp.
// Each has a lock beside it, which its command holds.
func sweep(ctx context.Context, home state.Home, p Progress) {
	entries, _ := os.ReadDir(home.Temp())
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), lockfile.Beside) && ctx.Err() == nil {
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
