// Package lockfile takes locks that end with their holder, however it dies.
// A lock belongs to the open file, so a parent can hand it to a child, and it
// holds across the hosts of most network file systems; Local tells the others.
package lockfile

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// ErrHeld means that another process holds the lock.
var ErrHeld = errors.New("locked by another process")

// Mode says who else may hold a lock.
type Mode int16

// The modes of a lock.
const (
	Exclusive Mode = unix.F_WRLCK
	Shared    Mode = unix.F_RDLCK
)

// Try takes the lock at path, or fails with ErrHeld. Closing the file releases
// it. A holder may remove the path.
func Try(path string, mode Mode) (*os.File, error) {
	for {
		f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
		if err != nil {
			return nil, err
		}
		if err := unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: int16(mode)}); err != nil {
			f.Close()
			if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EACCES) {
				return nil, ErrHeld
			}
			return nil, fmt.Errorf("lock %s: %w", path, err)
		}
		locked, err := f.Stat()
		if err != nil {
			f.Close()
			return nil, err
		}
		if current, err := os.Stat(path); err == nil && os.SameFile(locked, current) {
			return f, nil
		}
		f.Close() // The last holder removed the file as we opened it.
	}
}

// Retry is how often a waiter tries again: the kernel's own wait for a lock
// cannot be cancelled.
const Retry = 20 * time.Millisecond

// Wait takes the lock at path once it is free.
func Wait(ctx context.Context, path string, mode Mode) (*os.File, error) {
	for {
		f, err := Try(path, mode)
		if !errors.Is(err, ErrHeld) {
			return f, err
		}
		select {
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		case <-time.After(Retry):
		}
	}
}

// Held reports whether any process holds the lock at path.
func Held(path string) bool {
	f, err := os.Open(path)
	if err != nil {
		return false
	}
	defer f.Close()
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	return unix.FcntlFlock(f.Fd(), unix.F_OFD_GETLK, &lock) == nil && lock.Type != unix.F_UNLCK
}
