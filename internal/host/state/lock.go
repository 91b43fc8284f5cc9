package state

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"kelp/internal/sys/lockfile"
)

// Three things keep a second node off a folder. The file called lock is enough
// as a rule. The keeper also pins the folder itself, since a cleaner may remove
// that file. And a link names the host that has the folder, since some shared
// file systems do not show one host's locks to another.
const (
	lockName  = "lock"
	claimName = "host"
)

// claim is the target of that link. A link is made whole or not at all, and by
// one host only.
type claim struct {
	Host string `json:"host"`
	// LocalLocks is set if the other hosts may not see this one's lock.
	LocalLocks bool `json:"localLocks,omitempty"`
}

// Lock is the right to run, change or remove a node.
type Lock struct {
	File *os.File
	// dir follows the folder when it is renamed.
	dir *os.Root
	// claim is the link's target, which stays even if the host's name changes.
	claim string
}

// TryLock takes the lock of a folder that exists, or fails with lockfile.ErrHeld.
func (n Node) TryLock() (*Lock, error) {
	file, err := lockfile.Try(n.Lock(), lockfile.Exclusive)
	if err != nil {
		return nil, err
	}
	var lock *Lock
	if lockfile.Held(string(n)) {
		err = lockfile.ErrHeld
	} else if err = n.makeClaim(); err == nil {
		lock, err = n.InheritLock(file)
	}
	if err != nil {
		file.Close()
	}
	return lock, err
}

func (n Node) makeClaim() error {
	own := claim{LocalLocks: lockfile.Local(string(n))}
	own.Host, _ = os.Hostname()
	target, _ := json.Marshal(own)
	for {
		if err := os.Symlink(string(target), n.ClaimFile()); !errors.Is(err, fs.ErrExist) {
			// A full disk must not stop a delete, and a trial refuses one without links.
			return nil
		} else if old, _ := os.Readlink(n.ClaimFile()); old == string(target) {
			return nil
		} else if n.UnseenHolder() != "" {
			return lockfile.ErrHeld
		} else if err := os.Remove(n.ClaimFile()); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("take over from the node's last host: %w", err)
		}
	}
}

// InheritLock is the Lock whose File another process has passed on.
func (n Node) InheritLock(file *os.File) (*Lock, error) {
	dir, err := os.OpenRoot(string(n))
	if err != nil {
		return nil, err
	}
	target, _ := dir.Readlink(claimName)
	return &Lock{file, dir, target}, nil
}

// Reclaim puts the link back if it is gone, and names another host that has made its own.
func (l *Lock) Reclaim() (rival string) {
	target, err := l.dir.Readlink(claimName)
	if errors.Is(err, fs.ErrNotExist) && l.claim != "" {
		_ = l.dir.Symlink(l.claim, claimName) // The next call tries again.
	}
	if target == l.claim {
		return ""
	}
	return parseClaim(target).Host
}

// Unclaim tells the other hosts that this one is done with the folder.
func (l *Lock) Unclaim() {
	if target, _ := l.dir.Readlink(claimName); target == l.claim {
		_ = l.dir.Remove(claimName) // If it stays, it is as after a crash.
	}
}

// HandOver leaves the lock to the process that has inherited File.
func (l *Lock) HandOver() {
	l.dir.Close()
	l.File.Close()
}

// Close gives the lock up.
func (l *Lock) Close() {
	l.Unclaim()
	l.HandOver()
}

// ClaimFile is the link that names the host which has the folder.
func (n Node) ClaimFile() string { return filepath.Join(string(n), claimName) }

func parseClaim(text string) (c claim) {
	_ = json.Unmarshal([]byte(text), &c)
	return c
}

// UnseenHolder names another host that has taken the lock and not given it up,
// where a free lock does not prove that its node has ended.
func (n Node) UnseenHolder() string {
	own, _ := os.Hostname()
	target, _ := os.Readlink(n.ClaimFile())
	c := parseClaim(target)
	if c.Host == "" || c.Host == own {
		return ""
	}
	// A holder writes its name in the lock too, so one without it is another file.
	inLock, _ := os.ReadFile(n.Lock())
	if c.LocalLocks || parseClaim(string(inLock)).Host != c.Host || lockfile.Local(string(n)) {
		return c.Host
	}
	return ""
}

// Locked reports whether a keeper or a command has the node, here or on another host.
func (n Node) Locked() bool {
	return lockfile.Held(n.Lock()) || lockfile.Held(string(n)) || n.UnseenHolder() != ""
}
