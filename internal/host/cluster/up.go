package cluster

import (
	"cmp"
	"context"
	"errors"

	"kelp/internal/contract/config"
	"kelp/internal/host/keeper"
	"kelp/internal/host/kubeconfig"
	"kelp/internal/host/probe"
	"kelp/internal/host/state"
	"kelp/internal/sys/lockfile"
)

// UpOptions are the choices of kelp up.
type UpOptions struct {
	Settings Settings
	// One of Join and Bootstrap is set by kelp join.
	Join      *Joining
	Bootstrap *Bootstrap
	// Kubeconfig is the absolute path of the file that gets the cluster's context.
	Kubeconfig string
	// KeepContext leaves the current context there as it is.
	KeepContext bool
	// Foreground ties the cluster to this process, and needs it to be stopped.
	Foreground bool
	// NoUpgradeSnapshot lets a newer Kubernetes start with no snapshot first.
	NoUpgradeSnapshot bool
	// patient is set for a node that runs, and may need time to find its control plane again.
	patient bool
}

// joins reports whether the node is, or is to become, one of a cluster that began elsewhere.
func (o UpOptions) joins(old *state.Record) bool {
	return o.Join != nil || o.Bootstrap != nil || old.Role().HasJoined()
}

// checkRole refuses, on a worker, the settings that only a control-plane node acts on. A
// sibling has them all the same, since it has its cluster's settings.
func (o UpOptions) checkRole(old *state.Record, cfg config.Config) error {
	isWorker := old.Role().IsWorker() || o.Bootstrap != nil || o.Join != nil && !o.Join.Token.ControlPlane
	isSibling := old.Role().IsSibling() || o.Join != nil && o.Join.parent != ""
	if isWorker && !isSibling && (cfg.Registry.Enabled || len(cfg.Manifests) > 0 || cfg.Snapshots.Schedule != "") {
		return errors.New("registry, manifests, snapshots.schedule: only a control-plane node takes these settings, and this is a worker")
	}
	return nil
}

// Up returns once a pod can run on each of this host's nodes. If it fails, or
// ctx ends first, it stops what it started and keeps all data.
func Up(ctx context.Context, c state.Cluster, o UpOptions, p Progress) (*Started, error) {
	if probe.IsRealRoot() {
		return nil, errors.New(probe.RootRefusal.String())
	}
	if err := cmp.Or(kubeconfig.Check(o.Kubeconfig), o.Settings.checkManifests(), o.Settings.checkSnapshotFolder(c)); err != nil {
		return nil, err
	}
	old, _ := c.Load() // upNode reports a fault.
	p = &unrepeated{Progress: p}
	if o.Join == nil && o.Bootstrap == nil {
		var err error
		if o.Join, err = followCluster(ctx, c, p); err != nil {
			return nil, err
		}
	}
	first, err := upNode(ctx, c, o, p)
	if err != nil {
		return nil, first.mentionApplied(err)
	}
	started := &Started{WasRunning: true, Applied: first.applied, Registry: first.config.Registry}
	started.add(first)
	if first.child != nil {
		dropLostWorkers(ctx, c, p)
	}
	if err = started.startSiblings(ctx, first, p); err == nil {
		err = first.shareSettings(ctx)
	}
	if err == nil {
		err = setUp(ctx, first, old, o.Settings, p)
	}
	if err != nil {
		started.abort()
		return nil, first.mentionApplied(err)
	}
	if !o.Foreground {
		started.detach()
	}
	return started, nil
}

// startNode starts a node whose lock this process has taken. The steps are in
// start.go, in this order. None before joinCluster changes the node.
func startNode(ctx context.Context, c state.Cluster, lock *state.Lock, o UpOptions, p Progress) (runningNode, error) {
	s := &start{cluster: c, lock: lock, options: o, progress: p}
	for _, step := range []func(context.Context) error{
		s.mergeSettings,
		s.findMembers,
		s.checkHost,
		s.shareFolder,
		s.unpackPrograms,
		s.saveWayBack,
		s.joinCluster,
		s.saveRecord,
		s.startKeeper,
		s.awaitComponents,
		s.addContext,
	} {
		if err := step(ctx); err != nil {
			return runningNode{}, s.undo(err)
		}
	}
	noteStart(ctx, c, s.status, p)
	return runningNode{cluster: c, config: s.status.Config, child: s.keeper, canChange: true}, nil
}

// upNode starts one node, or waits for the command that has it already.
func upNode(ctx context.Context, c state.Cluster, o UpOptions, p Progress) (runningNode, error) {
	for {
		// A folder that this kelp cannot read is left untouched.
		old, err := loadToStart(c, o)
		if err != nil {
			return runningNode{}, err
		}
		lock, err := tryLock(c)
		if err == nil {
			return startNode(ctx, c, lock, o, p)
		} else if !errors.Is(err, lockfile.ErrHeld) {
			return runningNode{}, err
		}
		if old != nil {
			if err := checkMember(ctx, c, old); err != nil {
				return runningNode{}, err
			}
		}
		// Another command has the cluster. It may be starting it, or stopping it.
		if n, err := attach(ctx, c, o, p); !errors.Is(err, keeper.ErrAbsent) {
			return n, err
		}
		if err := pause(ctx, c, false); err != nil {
			return runningNode{}, err
		}
	}
}

// addContext adds the cluster to the user's kubeconfig, which a worker cannot.
func addContext(ctx context.Context, c state.Cluster, o UpOptions) error {
	if record, err := load(c); err != nil || record.Role().IsWorker() {
		return err
	}
	return client(c).AddKubeconfig(ctx, o.Kubeconfig, o.KeepContext)
}
