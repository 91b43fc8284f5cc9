package proctree

import (
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// marks are the namespaces that no two containers share.
var marks = []string{"mnt", "cgroup"}

// owners finds a process's container by its namespaces.
type owners[Container any] struct {
	byInode map[uint64]owner[Container]
}

type owner[Container any] struct {
	container *Container
	// pin keeps the namespace alive, since the kernel reuses their inodes.
	pin *os.File
}

// add gives c those namespaces of a process that are not the caller's.
func (o *owners[Container]) add(pid int, c *Container) error {
	if o.byInode == nil {
		o.byInode = map[uint64]owner[Container]{}
	}
	for _, kind := range marks {
		pin, err := os.Open(procPath(pid, "ns/"+kind))
		if err != nil {
			o.remove(c)
			return fmt.Errorf("track process %d: %w", pid, err)
		}
		inode := namespace(pid, kind)
		if _, taken := o.byInode[inode]; taken || inode == 0 || inode == namespace(os.Getpid(), kind) {
			pin.Close()
			continue
		}
		o.byInode[inode] = owner[Container]{c, pin}
	}
	return nil
}

func (o *owners[Container]) remove(c *Container) {
	for inode, owner := range o.byInode {
		if owner.container == c {
			owner.pin.Close()
			delete(o.byInode, inode)
		}
	}
}

// of returns nil for a process that is in no container's namespaces.
func (o *owners[Container]) of(pid int) *Container {
	for _, kind := range marks {
		if owner, ok := o.byInode[namespace(pid, kind)]; ok {
			return owner.container
		}
	}
	return nil
}

// namespace returns the inode of a process's namespace, or 0 if it has ended.
func namespace(pid int, kind string) uint64 {
	var st unix.Stat_t
	if unix.Stat(procPath(pid, "ns/"+kind), &st) == nil {
		return st.Ino
	}
	// A process whose first thread has ended shows its namespaces in the others.
	for _, tid := range Threads(pid) {
		if unix.Stat(procPath(pid, "task/"+strconv.Itoa(tid)+"/ns/"+kind), &st) == nil {
			return st.Ino
		}
	}
	return 0
}
