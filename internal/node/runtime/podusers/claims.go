package podusers

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/moby/locker"

	"kelp/internal/contract/idblock"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/owners"
	"kelp/internal/sys/sparefile"
	"kelp/internal/sys/subpath"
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
	Path    string        `json:"path"`
	Block   idblock.Block `json:"block"`
	Pod     string        `json:"pod"`
	Sandbox string        `json:"sandbox"`
}

// family names the volumes that may share files with the one at root, and starts
// the names of their files. The provisioner's share none, and any others may.
func family(root string) string {
	if subpath.Within(root, nodefs.Volumes) {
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
	shared := false
	for file, user := range users {
		switch {
		case user.Sandbox == p.sandbox && subpath.Within(root, user.Path):
			return nil
		case user.Sandbox == p.sandbox:
		case !running(user.Sandbox):
			if err := sparefile.Remove(file); err != nil {
				return err
			}
		case p.block.Size > 0 && user.Block.SameIDs(p.block) && user.Path == root:
			shared = true
		case (user.Block.Size > 0 || p.block.Size > 0) && nested(root, user.Path):
			return fmt.Errorf("the claim is in use by pod %s, which has other user IDs: only pods of one namespace that all have a user namespace, or all have none, "+
				"can use a claim at once, and no pod with one shares a hostPath; this pod starts when that one has ended", user.Pod)
		}
	}
	name, now := kin+"-"+hash(root), holding{root, p.block, p.name, p.sandbox}
	if shared {
		return c.join(name, now)
	}
	// Even the same block starts afresh: the kubelet may just have applied another fsGroup.
	if err := c.restore(root); err != nil {
		return err
	}
	if p.block.Size > 0 {
		if err := owners.Check(root, p.block); err != nil {
			if ids, _ := owners.IDs(root); p.require(ids) != nil {
				return errLacksIDs
			}
			return fmt.Errorf("%w; change its owner from another pod, or raise userNamespaces.idsPerPod in kelp's config", err)
		}
		if err := sparefile.Write(filepath.Join(c.records, name), now); err != nil {
			return err
		}
		if err := owners.Shift(root, p.block); err != nil {
			return err
		}
	}
	return sparefile.Write(filepath.Join(c.users, name+"-"+p.sandbox), now)
}

// join adds a user to a volume that is in its block already. The record keeps the
// longest list of high IDs, which starts with every other user's.
func (c *claims) join(name string, user holding) error {
	var held holding
	if err := sparefile.Read(filepath.Join(c.records, name), &held); err != nil {
		return err
	}
	if len(user.Block.High) > len(held.Block.High) {
		if err := sparefile.Write(filepath.Join(c.records, name), user); err != nil {
			return err
		}
	}
	return sparefile.Write(filepath.Join(c.users, name+"-"+user.Sandbox), user)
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
		if err := sparefile.Remove(file); err != nil {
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
			_ = sparefile.Remove(file) // The next call tries again.
		}
	}
}

// holdings reads a family's files in dir, and returns them by their paths.
func holdings(dir, family string) (map[string]holding, error) {
	files, err := sparefile.Glob(dir, family+"-*")
	all := map[string]holding{}
	for _, file := range files {
		var h holding
		if err := sparefile.Read(file, &h); errors.Is(err, os.ErrNotExist) {
			continue // It was removed meanwhile.
		} else if err != nil {
			return nil, err
		}
		all[file] = h
	}
	return all, err
}
