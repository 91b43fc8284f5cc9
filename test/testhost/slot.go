package testhost

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
)

const (
	baseDir    = "/var/tmp/kelp-testhost"
	slots      = 31
	idsPerSlot = 1 << 26
)

// A slot is one network's share of the machine: a folder and a range of IDs.
// The kernel counts keys, inotify watches and pipes by UID across namespaces,
// so networks that shared IDs would disturb each other.
type slot struct {
	dir  string
	lock *os.File

	mu        sync.Mutex
	next, end uint32
	released  bool
}

func claimSlot() (*slot, error) {
	if err := makeDir(baseDir, 0o755); err != nil && !errors.Is(err, os.ErrExist) {
		return nil, err
	}
	if info, err := os.Lstat(baseDir); err != nil || !info.IsDir() || info.Sys().(*syscall.Stat_t).Uid != 0 {
		return nil, fmt.Errorf("%s is not a folder that root owns; remove it", baseDir)
	}
	for i := 1; i <= slots; i++ {
		dir := filepath.Join(baseDir, strconv.Itoa(i))
		lock, err := os.OpenFile(dir+".lock", os.O_CREATE|os.O_RDWR, 0o600)
		if err != nil {
			return nil, err
		}
		if syscall.Flock(int(lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) != nil {
			lock.Close()
			continue
		}
		// A power cut leaves the last owner's files.
		if err := errors.Join(os.RemoveAll(dir), makeDir(dir, 0o755)); err != nil {
			lock.Close()
			return nil, err
		}
		first := uint32(i) * idsPerSlot
		return &slot{dir: dir, lock: lock, next: first, end: first + idsPerSlot}, nil
	}
	return nil, fmt.Errorf("all %d test networks under %s are in use", slots, baseDir)
}

// takeIDs reserves count IDs and returns the first.
func (s *slot) takeIDs(count uint32) (uint32, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if left := s.end - s.next; count > left {
		return 0, fmt.Errorf("want %d IDs, but this network has %d left", count, left)
	}
	s.next += count
	return s.next - count, nil
}

func (s *slot) release() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.released {
		return nil
	}
	s.released = true
	return errors.Join(os.RemoveAll(s.dir), s.lock.Close())
}
