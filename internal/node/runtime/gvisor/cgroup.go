package gvisor

import (
	"errors"
	"fmt"
	"os"
	"path"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"kelp/internal/sys/cgroup"
)

// joinPodCgroup moves the shim, this process's parent, below the pod's cgroup if
// there is one. The sandbox and the gofers that it starts are then held to the
// pod's limits together; the host cannot tell the sandbox's containers apart.
func joinPodCgroup(s *specs.Spec) error {
	if len(cgroup.OfNode()) == 0 {
		return nil
	}
	leaf := cgroup.Dir(cgroup.Mount).Sub(path.Dir(s.Linux.CgroupsPath)).Sub("gvisor")
	err := os.MkdirAll(string(leaf), 0o755)
	if err == nil {
		// This process may start a holder, which has a gofer too.
		err = errors.Join(leaf.Add(os.Getppid()), leaf.Add(os.Getpid()))
	}
	if err != nil {
		return fmt.Errorf("join the pod's cgroup: %w", err)
	}
	return nil
}
