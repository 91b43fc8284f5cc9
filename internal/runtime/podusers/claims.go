package podusers

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"kelp/internal/atomicfile"
	"kelp/internal/runtime/idpool"
	"kelp/internal/runtime/owners"
)

// claims passes persistent volumes between pods with different IDs. A volume's
// files are shifted into the block of the pod that uses it, and stay so until a
// pod with other IDs comes.
type claims struct {
	// records is a lasting folder with a file for each shifted volume. It is
	// written before any owner changes and removed after all are back, so a
	// crash at any point loses nothing.
	records string
	// users is a folder in memory, with a file for each pod that has mounted
	// each volume since the node started.
	users string
	// locks has a *sync.Mutex for each volume.
	locks sync.Map
}

type record struct {
	Path  string       `json:"path"`
	Block idpool.Block `json:"block"`
}

// user is a pod that has mounted a volume.
type user struct {
	Pod   string       `json:"pod"`
	Block idpool.Block `json:"block"`
}

// use makes the volume at root the pod's, unless a pod with other IDs runs on it.
func (c *claims) use(root string, p *pod, running func(sandbox string) bool) error {
	key := fmt.Sprintf("%x", sha256.Sum256([]byte(root)))[:32]
	lock, _ := c.locks.LoadOrStore(key, new(sync.Mutex))
	lock.(*sync.Mutex).Lock()
	defer lock.(*sync.Mutex).Unlock()

	users := filepath.Join(c.users, key)
	if _, err := os.Stat(filepath.Join(users, p.sandbox)); err == nil && running(p.sandbox) {
		return nil
	}
	if err := checkUsers(users, p, running); err != nil {
		return err
	}
	// Even the same block starts afresh: the kubelet has just applied fsGroup.
	path := filepath.Join(c.records, key)
	if err := restore(path); err != nil {
		return err
	}
	if p.block.Size > 0 {
		if err := owners.Check(root, p.block); err != nil {
			return fmt.Errorf("%w; change its owner from another pod, or raise userNamespaces.idsPerPod in kelp's config", err)
		}
		if err := write(path, record{root, p.block}); err != nil {
			return err
		}
		if err := owners.Shift(root, p.block); err != nil {
			return err
		}
	}
	return write(filepath.Join(users, p.sandbox), user{p.name, p.block})
}

// checkUsers forgets the pods that have ended, and fails if one that runs has
// other IDs than p.
func checkUsers(dir string, p *pod, running func(sandbox string) bool) error {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if !running(entry.Name()) {
			if err := os.Remove(path); err != nil {
				return err
			}
			continue
		}
		var other user
		if err := read(path, &other); err != nil {
			return err
		}
		if other.Block != p.block {
			return fmt.Errorf("the claim is in use by pod %s, which has other user IDs: with hostUsers: false, a claim's files can belong to only one pod at a time; "+
				"this pod starts when that one has ended (a Deployment needs the strategy Recreate)", other.Pod)
		}
	}
	return nil
}

// restore gives a volume its plain owners back, if it has a record.
func restore(path string) error {
	var r record
	if err := read(path, &r); errors.Is(err, os.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	if err := owners.Unshift(r.Path, r.Block); err != nil {
		return err
	}
	return os.Remove(path)
}

// forgetDeleted removes the records of volumes that no longer exist.
func (c *claims) forgetDeleted() {
	entries, _ := os.ReadDir(c.records)
	for _, entry := range entries {
		var r record
		if path := filepath.Join(c.records, entry.Name()); read(path, &r) == nil {
			if _, err := os.Lstat(r.Path); errors.Is(err, os.ErrNotExist) {
				_ = os.Remove(path) // The next start tries again.
			}
		}
	}
}

func read(path string, into any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(data, into); err != nil {
		return fmt.Errorf("read %s: %w", path, err)
	}
	return nil
}

func write(path string, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return atomicfile.Write(path, data, 0o600)
}
