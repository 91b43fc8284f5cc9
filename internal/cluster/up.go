package cluster

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"kelp/internal/config"
	"kelp/internal/host"
	"kelp/internal/keeper"
	"kelp/internal/kubeconfig"
	"kelp/internal/lockfile"
	"kelp/internal/state"
	"kelp/internal/version"
)

// UpOptions are the choices of kelp up.
type UpOptions struct {
	Settings Settings
	// Kubeconfig is the absolute path of the file that gets the cluster's context.
	Kubeconfig string
	// KeepContext leaves the current context there as it is.
	KeepContext bool
	// Foreground ties the cluster to this process, and needs it to be stopped.
	Foreground bool
}

// Up returns once a pod can run on each of this host's nodes. If it fails, or
// ctx ends first, it stops what it started and keeps all data.
func Up(ctx context.Context, c state.Cluster, o UpOptions, p Progress) (*Started, error) {
	if host.IsRealRoot() {
		return nil, errors.New(host.RootRefusal.String())
	}
	if err := kubeconfig.Check(o.Kubeconfig); err != nil {
		return nil, err
	}
	p = &unrepeated{Progress: p}
	first, err := upNode(ctx, c, o, p)
	if err != nil {
		return nil, err
	}
	s := &Started{WasRunning: true}
	s.add(first)
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	if first.child != nil {
		go func() {
			<-first.child.Done()
			cancel(errors.New("the first node stopped"))
		}()
	}
	err = s.startSiblings(ctx, c, first.config, p)
	for _, n := range slices.Backward(s.own) {
		if err != nil {
			n.child.Abort()
		} else if !o.Foreground {
			n.child.Detach()
		}
	}
	if err != nil {
		return nil, err
	}
	return s, nil
}

func upNode(ctx context.Context, c state.Cluster, o UpOptions, p Progress) (runningNode, error) {
	for {
		// A folder that this kelp cannot read is left untouched.
		old, err := c.Load()
		if err == nil {
			err = errors.Join(o.Settings.Join.fits(c, old), o.Settings.Bootstrap.fits(c, old))
		}
		if err != nil {
			return runningNode{}, err
		}
		lock, err := tryLock(c)
		if err == nil {
			return start(ctx, c, lock, o, p)
		} else if !errors.Is(err, lockfile.ErrHeld) {
			return runningNode{}, err
		}
		if old != nil {
			if err := checkMember(ctx, c, old); err != nil {
				return runningNode{}, err
			}
		}
		// Another command has the cluster. It may be starting it, or stopping it.
		for _, note := range fullDiskNotes(c) {
			p.Note(note)
		}
		if cfg, err := attach(ctx, c, o, p); !errors.Is(err, keeper.ErrAbsent) {
			return runningNode{cluster: c, config: cfg}, err
		}
		if err := pause(ctx, c, false); err != nil {
			return runningNode{}, err
		}
	}
}

func tryLock(c state.Cluster) (*os.File, error) {
	for {
		err := os.MkdirAll(string(c.Node()), 0o700)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, fmt.Errorf("create the state folder: %w; set KELP_HOME to a folder of yours", err)
		}
		lock, err := lockfile.Try(c.Node().Lock(), lockfile.Exclusive)
		if err == nil {
			keeper.ClaimLock(lock)
		}
		// The folder may be deleted under us, but not again and again.
		if _, statErr := os.Stat(string(c.Home)); !errors.Is(err, fs.ErrNotExist) || statErr != nil {
			return lock, err
		}
	}
}

// pause waits a moment for the holder of the lock, and fails if that is another
// host. A keeper that has answered is on this one, whatever its name was then.
func pause(ctx context.Context, c state.Cluster, answered bool) error {
	select {
	case <-ctx.Done():
		return fmt.Errorf("%w while another kelp command held %s", context.Cause(ctx), c.Node().Lock())
	case <-time.After(lockfile.Retry):
	}
	if !answered && lockfile.Held(c.Node().Lock()) {
		return elsewhere(c)
	}
	return nil
}

func start(ctx context.Context, c state.Cluster, lock *os.File, o UpOptions, p Progress) (runningNode, error) {
	child, err := launch(ctx, c, lock, o.Settings, p)
	if err != nil && !c.Exists() {
		// A joiner's key stays, and so its folder: the cluster may know it already.
		for _, path := range []string{c.Node().Lock(), string(c.Node()), filepath.Dir(string(c.Node())), c.Dir()} {
			_ = os.Remove(path)
		}
	}
	lock.Close()
	if err != nil {
		return runningNode{}, err
	}
	status, err := awaitChild(ctx, c, child, p)
	if err == nil {
		err = addContext(ctx, c, o)
	}
	if err != nil {
		child.Abort()
		record, _ := c.Load()
		return runningNode{}, fmt.Errorf("%w\nThe %s is stopped, with its data kept. For details: %s", err, record.Noun(), Command(c, "logs"))
	}
	for _, note := range status.Notes {
		p.Note(note)
	}
	return runningNode{c, status.Config, child}, nil
}

// addContext adds the cluster to the user's kubeconfig, which a worker cannot.
func addContext(ctx context.Context, c state.Cluster, o UpOptions) error {
	if record, err := load(c); err != nil || record.Worker() {
		return err
	}
	return client(c).AddKubeconfig(ctx, o.Kubeconfig, o.KeepContext)
}

// awaitChild follows a keeper that this process started until its cluster is up.
func awaitChild(ctx context.Context, c state.Cluster, child *keeper.Child, p Progress) (keeper.Status, error) {
	steps := newSteps(p)
	for {
		status, err := client(c).AwaitRunning(ctx, steps.show)
		if !errors.Is(err, keeper.ErrAbsent) {
			return status, steps.explain(err)
		}
		// It does not listen yet, or no longer.
		select {
		case <-child.Done():
			if child.Err() == nil {
				return status, errors.New("another command stopped the cluster as it started")
			}
			return status, child.Err()
		case <-time.After(5 * time.Millisecond):
		}
	}
}

// attach waits for a cluster that another command runs, and returns its settings.
// It says how they differ from those asked for.
func attach(ctx context.Context, c state.Cluster, o UpOptions, p Progress) (config.Config, error) {
	steps := newSteps(p)
	status, err := client(c).AwaitRunning(ctx, func(s keeper.Status) {
		if s.State == keeper.Starting || s.State == keeper.Degraded {
			steps.show(s)
		}
	})
	if err != nil {
		return status.Config, steps.explain(err)
	}
	steps.finish()
	return status.Config, adopt(ctx, c, status, o, p)
}

func adopt(ctx context.Context, c state.Cluster, status keeper.Status, o UpOptions, p Progress) error {
	if o.Foreground {
		return fmt.Errorf("cluster %q is already running, so it cannot run in the foreground; run %s first", c.Name, Command(c, "down"))
	}
	record, err := load(c)
	if err != nil {
		return err
	}
	wanted, err := o.Settings.apply(c, status.Config)
	if err != nil {
		return err
	}
	if err := checkFixed(c, record.Addresses, wanted.Network); err != nil {
		return err
	}
	restart := func() string { return fmt.Sprintf("run %s, then this command again", Command(c, "down")) }
	if changed := config.Changed(status.Config, wanted); len(changed) > 0 {
		p.Note(fmt.Sprintf("these changed settings need a restart and are not in force: %s; %s", strings.Join(changed, ", "), restart()))
	}
	if status.Version != version.Kelp {
		p.Note(fmt.Sprintf("the cluster runs kelp %s, and this is %s; to switch, %s", status.Version, version.Kelp, restart()))
	}
	return addContext(ctx, c, o)
}
