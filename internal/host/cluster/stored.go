package cluster

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"kelp/internal/contract/plan"
	"kelp/internal/host/keeper"
	"kelp/internal/host/state"
	"kelp/internal/sys/version"
)

// checkStored refuses a node that this kelp's Kubernetes must not start, or whose
// data is gone. old may be nil.
func checkStored(c state.Cluster, old *state.Record) error {
	if old == nil {
		return nil
	}
	err := state.CheckKubernetes(old.Kubernetes, version.Kubernetes, !old.Role().IsWorker())
	if err == nil {
		err = checkData(c, old)
	}
	if err != nil {
		return fmt.Errorf("%s %q cannot start, and is left as it is: %w", old.Noun(), c.Name, err)
	}
	return nil
}

func checkData(c state.Cluster, r *state.Record) error {
	if _, err := os.Stat(c.Node().Data()); !errors.Is(err, fs.ErrNotExist) || len(r.CA) == 0 {
		return nil
	}
	if r.Role().HasJoined() {
		// A joiner has its record before its data, and its keeper's log only after.
		if _, err := os.Stat(filepath.Join(c.Node().Logs(), keeper.Keeper+".log")); err != nil {
			return nil
		}
	}
	n := plan.Node{Role: r.Role(), Folder: folderOf(c)}
	// A delete may have taken the whole folder meanwhile.
	if !c.Exists() {
		return nil
	}
	return fmt.Errorf("its data, %s, is missing; %s", c.Node().Data(), n.LossRemedy())
}

// loadToStart reads the record, if there is one, of a folder that may be started
// with these options.
func loadToStart(c state.Cluster, o UpOptions) (*state.Record, error) {
	if err := c.CheckOwn(); err != nil {
		return nil, err
	}
	old, err := c.Load()
	if err != nil {
		return nil, err
	}
	if err := checkParent(c, old, o.Join); err != nil {
		return nil, err
	}
	return old, errors.Join(checkStored(c, old), o.Join.fits(c, old), o.Bootstrap.fits(c, old))
}
