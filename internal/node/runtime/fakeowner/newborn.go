package fakeowner

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// A newborn is a file that the kernel is about to make. Nothing says when it has, so it
// gets its owner before the next call that could look at it or move it.
type newborn struct {
	thread int
	folder file
	name   string
	owner  owner
	// linked is set if the name may only be another for an old file.
	linked bool
}

// expect notes who is about to make a file.
func (k *Keeper) expect(r request, who Caller) {
	p, err := r.place()
	if err != nil {
		return
	}
	const maxLinks = 40
	for range maxLinks {
		dir, name := path.Split(strings.TrimRight(p.path, "/"))
		folder, err := place{p.thread, p.dir, dir}.open(true)
		if err != nil {
			return
		}
		target := make([]byte, unix.PathMax)
		n, err := unix.Readlinkat(folder.fd, name, target)
		if errors.Is(err, unix.ENOENT) && name != "" {
			k.add(newborn{p.thread, folder, name, owner{who.UID, who.GID}, r.action == link})
			return
		}
		if folder.close(); err != nil || r.action != open {
			return
		}
		if p.path = string(target[:n]); !path.IsAbs(p.path) {
			p.path = dir + p.path
		}
	}
}

func (k *Keeper) add(n newborn) {
	if above, _ := n.folder.owner(); n.folder.stat.Mode&unix.S_ISGID != 0 {
		n.owner.gid = above.gid
	}
	// An earlier try at the same name has failed.
	k.drop(func(old newborn) bool {
		return old.name == n.name && old.folder.stat.Dev == n.folder.stat.Dev && old.folder.stat.Ino == n.folder.stat.Ino
	})
	if n.owner == (owner{}) {
		n.folder.close()
	} else {
		k.newborn = append(k.newborn, n)
	}
}

func (k *Keeper) drop(done func(newborn) bool) {
	k.newborn = slices.DeleteFunc(k.newborn, func(n newborn) bool {
		if !done(n) {
			return false
		}
		n.folder.close()
		return true
	})
}

// settle gives each new file its owner. thread is making another call, so its last one is over.
func (k *Keeper) settle(thread int) {
	k.drop(func(n newborn) bool {
		over := n.thread == thread || errors.Is(unix.Kill(n.thread, 0), unix.ESRCH)
		f, err := newFile(unix.Openat(n.folder.fd, n.name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0))
		if err != nil {
			return over
		}
		defer f.close()
		if now, ok := f.owner(); ok && now == (owner{}) && (!n.linked || f.stat.Nlink == 1) {
			// It may have been removed meanwhile.
			if err := f.setOwner(n.owner); err != nil && !errors.Is(err, unix.ENOENT) {
				k.failure = cmp.Or(k.failure, fmt.Errorf("give the new file %s its owner %d:%d: %w", n.name, n.owner.uid, n.owner.gid, err))
			}
		}
		return true
	})
}

// Finish settles the last files of a container that has ended. It fails if any file lacks its owner.
func (k *Keeper) Finish() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.settle(0)
	k.drop(func(newborn) bool { return true })
	return k.failure
}
