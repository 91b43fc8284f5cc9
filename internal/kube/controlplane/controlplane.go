// Package controlplane runs etcd, the API server, the controller manager and
// the scheduler in one process, and sets up what every kelp cluster has.
package controlplane

import (
	"context"
	"fmt"
	"time"

	"kelp/internal/addon"
	"kelp/internal/kube/backup"
	"kelp/internal/kube/client"
	"kelp/internal/kube/membership"
	"kelp/internal/kube/upstream"
	"kelp/internal/layout"
	"kelp/internal/plan"
	"kelp/internal/ready"
)

// Run runs the control plane until ctx ends. It reports ready once the API
// serves and has the built-in objects.
func Run(ctx context.Context, n *plan.Node, supervisor *ready.Pipe) error {
	if err := upstream.Prepare(n.Config.FeatureGates); err != nil {
		return err
	}
	if err := client.WriteKubeconfigs(layout.Admin, layout.ControllerManager, layout.Scheduler); err != nil {
		return err
	}
	admin, err := client.New(layout.Admin)
	if err != nil {
		return err
	}
	quorum := &quorum{plan: n}
	// All flags are read before anything starts, so a bad one changes nothing.
	apiServer, err := newAPIServer(n, admin, quorum)
	if err != nil {
		return err
	}
	controllerManager, err := newControllerManager(n)
	if err != nil {
		return err
	}
	scheduler, err := newScheduler(n)
	if err != nil {
		return err
	}

	startup := client.Startup{Pipe: supervisor}
	if n.WasUp {
		startup.Patience = 30 * time.Second
	}
	etcd, err := startEtcd(ctx, n, &startup)
	if err != nil {
		return fmt.Errorf("etcd: %w", err)
	}
	quorum.server = etcd.Server
	// Only etcd holds state, so only it is waited for. The API server would
	// spend its own shutdown on watches that are about to end anyway.
	defer etcd.Server.Stop()
	if err := backup.Settle(ctx, n); err != nil {
		return err
	}

	parts, running := upstream.NewParts(ctx)
	parts.Go("etcd", func(ctx context.Context) error { return watchEtcd(ctx, etcd) })
	parts.Go("kube-apiserver", apiServer)
	control := func() {
		parts.Go("kube-controller-manager", controllerManager)
		parts.Go("kube-scheduler", scheduler)
		if n.Member != nil {
			parts.Go("join approver", func(ctx context.Context) error { return membership.Approve(ctx, n, admin) })
		}
		if n.Shared() {
			parts.Go("etcd's members", func(ctx context.Context) error { return quorum.grow(ctx, admin) })
		}
	}
	start := func() error {
		if err := startup.Await(running, "the API server", func(ctx context.Context) error {
			return admin.RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error()
		}); err != nil {
			return err
		}
		if n.Shared() {
			parts.Go("election", func(ctx context.Context) error { return lead(ctx, quorum, admin, control) })
		} else {
			control()
		}
		if err := startup.Hope(running, "the built-in objects", func(ctx context.Context) error {
			return addon.Install(ctx, n, admin)
		}); err != nil {
			return err
		}
		parts.Go("node controller", func(ctx context.Context) error { return completeNodes(ctx, n, admin) })
		parts.Go("built-in objects", func(ctx context.Context) error { return addon.Keep(ctx, n, admin) })
		startup.Done()
		return nil
	}
	return parts.Finish(ctx, start())
}
