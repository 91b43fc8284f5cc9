package gvisor

import (
	"errors"
	"os"

	"kelp/internal/node/runtime/pidlimit"
	"kelp/internal/node/runtime/priority"
	"kelp/internal/node/runtime/spec"
)

// restrain keeps a sandbox from taking the node's CPU time and processes. It descends from
// the shim, which is this process's parent, and a holder descends from this process.
func restrain(bundle string) error {
	s, err := spec.Read(bundle)
	if err != nil {
		return err
	}
	limits, err := pidlimit.Load()
	if err != nil {
		return err
	}
	pidlimit.Cap(s.Process, limits.InGVisor())
	return errors.Join(spec.Write(bundle, s), limits.LimitGVisor(os.Getppid()), priority.Lower(os.Getppid()), priority.Lower(os.Getpid()))
}
