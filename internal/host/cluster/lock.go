package cluster

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"kelp/internal/host/keeper"
	"kelp/internal/host/state"
	"kelp/internal/sys/atomicfile"
	"kelp/internal/sys/lockfile"
)

func tryLock(c state.Cluster) (*state.Lock, error) {
	if err := c.CheckOwn(); err != nil {
		return nil, err
	}
	for tries := 1; ; tries++ {
		err := atomicfile.MkdirAll(string(c.Node()), 0o700)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, fmt.Errorf("create the state folder: %w; set KELP_HOME to a folder of yours", err)
		}
		lock, err := c.Node().TryLock()
		if err == nil {
			keeper.ClaimLock(lock.File)
		}
		// The folder may be deleted under us, but not again and again.
		if !errors.Is(err, fs.ErrNotExist) || tries == 10 {
			return lock, err
		}
	}
}

// inUse reports whether the node is locked. If it is not, a claim that a crash
// has left on it is withdrawn, so that another host can start it.
func inUse(c state.Cluster) bool {
	if c.Node().Locked() {
		return true
	}
	if _, err := os.Lstat(c.Node().ClaimFile()); err == nil {
		if lock, err := c.Node().TryLock(); err == nil {
			lock.Close()
		}
	}
	return false
}

// pause waits a moment for the holder of the lock, and fails if that is another
// host. A keeper that has answered is on this one, whatever its name was then.
func pause(ctx context.Context, c state.Cluster, answered bool) error {
	select {
	case <-ctx.Done():
		return fmt.Errorf("%w while another kelp command held %s", context.Cause(ctx), c.Node().Lock())
	case <-time.After(lockfile.Retry):
	}
	if !answered && c.Node().Locked() {
		return elsewhere(c)
	}
	return nil
}

// elsewhere fails if another host that shares the state folder runs the cluster.
// Call it when the lock is held and no keeper answers.
func elsewhere(c state.Cluster) error {
	if other := c.Node().UnseenHolder(); other != "" {
		return fmt.Errorf("cluster %q is running on the host %s, or crashed there; its lock cannot be seen from here, so kelp cannot tell which; run %s there, or, if you are sure that it has ended, remove %s",
			c.Name, other, Command(c, "down"), c.Node().ClaimFile())
	}
	if other := keeper.OtherHost(c.Node()); other != "" {
		return fmt.Errorf("cluster %q is running on the host %s; use it there, or pick another cluster with --name", c.Name, other)
	}
	return nil
}
