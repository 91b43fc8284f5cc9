package podusers

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/moby/locker"

	"kelp/internal/atomicfile"
	"kelp/internal/layout"
	"kelp/internal/runtime/idpool"
	"kelp/internal/runtime/owners"
	"kelp/internal/subpath"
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
	// locks has one for each family that is being worked on.
	locks locker.Locker
}

// holding says that the files at and below Path have the IDs of Block.
type holding struct {
	Path    string       `json:"path"`
	Block   idpool.Block `json:"block"`
	Pod     string       `json:"pod"`
	Sandbox string       `json:"sandbox"`
}

// family names the volumes that may share files with the one at root, and starts
// the names of their files. The provisioner's share none, and any others may.
func family(root string) string {
	if subpath.Within(root, layout.Volumes) {
		return hash(root)
	}
	return "other"
}

// anyFamily matches every family, but not the hidden file of a write that is
// under way or was cut short.
const anyFamily = "[^.]*"

// provisioned matches the families of the provisioner's volumes.
const provisioned = "[0-9a-f]*"

func hash(s string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(s)))[:32] }

// use makes the volume at root the pod's, unless a pod with other IDs runs on it.
func (c *claims) use(root string, p *pod, running func(sandbox string) bool) error {
	kin := family(root)
	c.locks.Lock(kin)
	defer c.locks.Unlock(kin) //nolint:errcheck // It fails only for a name that is not locked.

	users, err := holdings(c.users, kin)
	if err != nil {
		return err
	}
	for file, user := range users {
		switch {
		case user.Sandbox == p.sandbox && subpath.Within(root, user.Path):
			return nil
		case !running(user.Sandbox):
			if err := os.Remove(file); err != nil {
				return err
			}
		case user.Block != p.block && nested(root, user.Path):
			return fmt.Errorf("the claim is in use by pod %s, which has other user IDs: with hostUsers: false, a volume's files can belong to only one pod at a time; "+
				"this pod starts when that one has ended (a Deployment needs the strategy Recreate)", user.Pod)
		}
	}
	// Even the same block starts afresh: the kubelet has just applied fsGroup.
	if err := c.restore(root); err != nil {
		return err
	}
	name, now := kin+"-"+hash(root), holding{root, p.block, p.name, p.sandbox}
	if p.block.Size > 0 {
		if err := owners.Check(root, p.block); err != nil {
			return fmt.Errorf("%w; change its owner from another pod, or raise userNamespaces.idsPerPod in kelp's config", err)
		}
		if err := write(filepath.Join(c.records, name), now); err != nil {
			return err
		}
		if err := owners.Shift(root, p.block); err != nil {
			return err
		}
	}
	return write(filepath.Join(c.users, name+"-"+p.sandbox), now)
}

// restore gives their plain owners back to the shifted volumes that share files
// with the one at root.
func (c *claims) restore(root string) error {
	records, err := holdings(c.records, family(root))
	if err != nil {
		return err
	}
	for file, r := range records {
		if !nested(root, r.Path) {
			continue
		}
		if err := owners.Unshift(r.Path, r.Block); err != nil && !errors.Is(err, os.ErrNotExist) {
			return err
		}
		if err := os.Remove(file); err != nil {
			return err
		}
	}
	return nil
}

// forgetDeleted removes the records of volumes that no longer exist.
func (c *claims) forgetDeleted() { removeOrphans(c.records, anyFamily) }

// forgetUsers removes the users of deleted volumes. A family's next pod clears
// out its users, but a provisioned volume's family ends with it.
func (c *claims) forgetUsers() { removeOrphans(c.users, provisioned) }

// removeOrphans removes a family's files in dir whose volumes no longer exist.
func removeOrphans(dir, family string) {
	all, _ := holdings(dir, family) // The volume's next pod reports a bad one.
	for file, h := range all {
		if _, err := os.Lstat(h.Path); errors.Is(err, os.ErrNotExist) {
			_ = os.Remove(file) // The next call tries again.
		}
	}
}

// holdings reads a family's files in dir, and returns them by their paths.
func holdings(dir, family string) (map[string]holding, error) {
	files, err := filepath.Glob(filepath.Join(dir, family+"-*"))
	all := map[string]holding{}
	for _, file := range files {
		var h holding
		if err := read(file, &h); errors.Is(err, os.ErrNotExist) {
			continue // It was removed meanwhile.
		} else if err != nil {
			return nil, err
		}
		all[file] = h
	}
	return all, err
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
