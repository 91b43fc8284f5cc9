package singleid

import (
	"fmt"
	"os"
	"os/exec"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/nodefs"
)

// maxNamespaces bounds the users as which one container can run programs.
const maxNamespaces = 256

// namespaces are the user namespaces of one container. Processes of the same
// user share one, since only then may they look into each other.
type namespaces struct {
	mu     sync.Mutex
	byUser map[[2]uint32]*os.File
	places map[uint64]place
}

// place is the user namespace that a process is in.
type place int

const (
	// elsewhere is one that the container made, and whose IDs are its own affair.
	elsewhere place = iota
	inNode
	moved
)

func newNamespaces() (*namespaces, error) {
	node, err := userNamespace(os.Getpid())
	return &namespaces{byUser: map[[2]uint32]*os.File{}, places: map[uint64]place{node: inNode}}, err
}

func procPath(pid int, name string) string { return fmt.Sprintf("/proc/%d/%s", pid, name) }

func userNamespace(pid int) (uint64, error) {
	var st unix.Stat_t
	err := unix.Stat(procPath(pid, "ns/user"), &st)
	return st.Ino, err
}

func (n *namespaces) place(pid int) place {
	inode, err := userNamespace(pid)
	if err != nil {
		return inNode // In doubt it is not yet moved.
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.places[inode]
}

// showing returns a namespace in which the node's one ID is uid and gid.
func (n *namespaces) showing(uid, gid uint32) (*os.File, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if f := n.byUser[[2]uint32{uid, gid}]; f != nil {
		return f, nil
	}
	if n.byUser == nil {
		return nil, os.ErrClosed
	} else if len(n.byUser) >= maxNamespaces {
		return nil, fmt.Errorf("the container has run programs as %d users already", maxNamespaces)
	}
	holder := exec.Command(nodefs.Bin + "/pause")
	holder.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER,
		UidMappings: []syscall.SysProcIDMap{{ContainerID: int(uid), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{ContainerID: int(gid), Size: 1}},
	}
	if err := holder.Start(); err != nil {
		return nil, fmt.Errorf("create a user namespace: %w", err)
	}
	defer func() {
		_ = holder.Process.Kill()
		_ = holder.Wait() // The shim's reaper may get there first.
	}()
	inode, err := userNamespace(holder.Process.Pid)
	if err != nil {
		return nil, err
	}
	f, err := os.Open(procPath(holder.Process.Pid, "ns/user"))
	if err == nil {
		n.byUser[[2]uint32{uid, gid}], n.places[inode] = f, moved
	}
	return f, err
}

func (n *namespaces) close() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, f := range n.byUser {
		f.Close()
	}
	n.byUser = nil
}
