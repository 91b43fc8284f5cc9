package kubeconfig

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// staleLock is the age at which a lock must be from a writer that died.
const staleLock = 10 * time.Second

// lock takes kubectl's lock, which is an empty file that exists.
func lock(ctx context.Context, path string) (unlock func(), err error) {
	path += ".lock"
	var age lockAge
	for {
		if f, err := os.OpenFile(path, os.O_CREATE|os.O_EXCL, 0o600); err == nil {
			f.Close()
			return func() { _ = os.Remove(path) }, nil
		} else if !errors.Is(err, fs.ErrExist) {
			return nil, err
		}
		if err := removeIfStale(path, &age); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		select {
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// removeIfStale looks and removes under a lock on the folder. Otherwise one of
// two waiters could remove the lock that the other has just made.
func removeIfStale(path string, age *lockAge) error {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer dir.Close()
	if errors.Is(unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK) {
		return nil
	}
	info, err := os.Lstat(path)
	if err != nil || age.of(info.ModTime(), time.Now()) <= staleLock {
		return err
	} else if !info.Mode().IsRegular() || info.Size() > 0 {
		return fmt.Errorf("%s is not an empty file, as kubectl's lock would be; move it away", path)
	}
	return os.Remove(path)
}

// lockAge tells how old a lock is, even if a file server's clock is ahead.
type lockAge struct{ made, firstSeen time.Time }

func (a *lockAge) of(made, now time.Time) time.Duration {
	// The wait for an earlier lock says nothing of this one.
	if a.firstSeen.IsZero() || !made.Equal(a.made) {
		a.made, a.firstSeen = made, now
	}
	return max(now.Sub(made), now.Sub(a.firstSeen))
}
