// Package controlplane runs etcd, the API server, the controller manager and
// the scheduler in one process, and sets up what every kelp cluster has.
package controlplane

import (
	"context"
	"fmt"
	"time"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/component"
	"kelp/internal/node/component/client"
	"kelp/internal/node/controlplane/backup"
	"kelp/internal/node/controlplane/balancer"
	"kelp/internal/node/controlplane/etcd"
	"kelp/internal/node/controlplane/membership"
	"kelp/internal/node/controlplane/objects"
	"kelp/internal/node/controlplane/presence"
	"kelp/internal/sys/ready"
)

// Run runs the control plane until ctx ends. It reports ready once the API
// serves and has the built-in objects, and the controllers can work.
func Run(ctx context.Context, n *plan.Node, supervisor *ready.Pipe) error {
	if err := component.Prepare(n.Config.FeatureGates); err != nil {
		return err
	}
	if err := client.WriteKubeconfigs(nodefs.Admin, nodefs.ControllerManager, nodefs.Scheduler); err != nil {
		return err
	}
	admin, err := client.New(nodefs.Admin)
	if err != nil {
		return err
	}
	keys, err := prepareKeys()
	if err != nil {
		return err
	}
	store := etcd.New(n)
	watches := controllers{newCaches("kube-scheduler", n.Shared()), newCaches("kube-controller-manager", n.Shared())}
	// All flags are read before anything starts, so a bad one changes nothing.
	apiServer, err := newAPIServer(n, keys, admin, store, watches)
	if err != nil {
		return err
	}
	controllerManager, err := newControllerManager(n, keys, watches.manager)
	if err != nil {
		return err
	}
	scheduler, err := newScheduler(n, watches.scheduler)
	if err != nil {
		return err
	}

	startup := client.Startup{Pipe: supervisor}
	if n.Proven() {
		startup.Patience = 30 * time.Second
	}
	if err := store.Start(ctx, &startup); err != nil {
		return fmt.Errorf("etcd: %w", err)
	}
	// Only etcd holds state, so only it is waited for. The API server would
	// spend its own shutdown on watches that are about to end anyway.
	defer store.Stop()
	if err := backup.Settle(ctx, n); err != nil {
		return err
	}

	isNew := store.NeverWritten()
	parts, running := component.NewParts(ctx)
	parts.Go("etcd", store.Watch)
	parts.Go("kube-apiserver", func(ctx context.Context) error { return apiServer(ctx, isNew) })
	control := func() {
		parts.Go("kube-controller-manager", func(ctx context.Context) error { return controllerManager(ctx, isNew) })
		parts.Go("kube-scheduler", func(ctx context.Context) error {
			if n.Member != nil {
				parts.Go("absent nodes", presence.Begin(ctx, n.Name, admin).Run)
			}
			return scheduler(ctx)
		})
		parts.Go("LoadBalancers' addresses", func(ctx context.Context) error { return balancer.Run(ctx, n.Addresses, admin) })
		if n.Member != nil {
			parts.Go("join approver", func(ctx context.Context) error { return membership.Approve(ctx, n, admin) })
		}
		if n.Shared() {
			parts.Go("etcd's members", func(ctx context.Context) error { return store.FollowNodes(ctx, admin) })
		}
	}
	start := func() error {
		if err := awaitAPIServer(running, admin, &startup); err != nil {
			return err
		}
		if n.Shared() {
			parts.Go("election", func(ctx context.Context) error { return lead(ctx, n.Name, store, admin, control) })
		} else {
			control()
		}
		parts.Go("node controller", func(ctx context.Context) error { return completeNodes(ctx, n, admin) })
		if err := installBuiltIns(running, n, admin, &startup); err != nil {
			return err
		}
		parts.Go("built-in objects", func(ctx context.Context) error { return objects.Keep(ctx, n, admin) })
		parts.Go("DNS Service", func(ctx context.Context) error { return objects.FollowDNSService(ctx, n, admin) })
		parts.Go("storage classes", func(ctx context.Context) error { return objects.AddPeerClasses(ctx, admin) })
		// Among several, another node may lead.
		if store.Alone() {
			if err := awaitControllers(running, n, watches, &startup); err != nil {
				return err
			}
		}
		addChecks(n, admin, watches, supervisor)
		startup.Done()
		return nil
	}
	return parts.Finish(ctx, start())
}
