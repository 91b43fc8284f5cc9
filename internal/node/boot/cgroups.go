package boot

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"kelp/internal/sys/cgroup"
)

// openCgroups lets the node make cgroups below its own root, which the keeper
// has left by now.
func openCgroups() error {
	const flags = unix.MS_REMOUNT | unix.MS_BIND | unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	if err := unix.Mount("", cgroup.Mount, "", flags, ""); err != nil {
		return fmt.Errorf("make %s writable: %w", cgroup.Mount, err)
	}
	const system = "system"
	root := cgroup.Dir(cgroup.Mount)
	if err := root.Split(system, os.Getpid()); err != nil {
		return err
	}
	// The kubelet gives the pods a weight that grows with the number of cores.
	return root.Sub(system).Prefer()
}
