// Package containerd runs upstream's containerd in this process, with only the
// plugins that a kelp node needs. Pods belong to their shims, so they outlive
// this process, and the next one finds them again.
package containerd

import (
	"context"
	"fmt"
	"path/filepath"

	"github.com/containerd/containerd/v2/cmd/containerd/server"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/version"
	"github.com/containerd/log"

	"kelp/internal/contract/plan"
	"kelp/internal/node/containerd/image"
	"kelp/internal/node/runtime/podusers"
	"kelp/internal/sys/ready"
)

// Run serves containerd until ctx ends, and reports ready once CRI can run a
// pod. It may be called only once in a process.
func Run(ctx context.Context, n *plan.Node, supervisor *ready.Pipe) error {
	if err := log.SetFormat(log.TextFormat); err != nil {
		return err
	}
	log.G(ctx).WithField("version", version.Version).Info("starting containerd")
	puller, err := followRegistries(n)
	if err != nil {
		return err
	}
	users, err := podusers.New(n)
	if err != nil {
		return err
	}
	go users.Run(ctx)
	images := newStore(n)
	registerPuller(images, puller)
	count, err := serveMetrics(ctx)
	if err != nil {
		return fmt.Errorf("serve containerd's metrics: %w", err)
	}
	registerAPI(count, finishStarts, preferLoaded(images), passPullCredentials, syncPullRecords, keepReadOnly, refuseUnfitPods(n), new(streamRelay).intercept,
		new(gvisorForwarder).intercept, passTarget, users.Intercept)
	fitForPodUsers(users, n.Snapshotter)
	if err := runTasks(ctx, n, supervisor); err != nil {
		return err
	}
	sweepNetns()

	config := serverConfig(n)
	if err := server.CreateTopLevelDirectories(config); err != nil {
		return err
	}
	if err := mount.SetTempMountLocation(filepath.Join(config.Root, "tmpmounts")); err != nil {
		return err
	}
	// An earlier process that was killed while it unpacked a layer leaves a mount.
	if warnings, err := mount.CleanupTempMounts(0); err != nil || len(warnings) > 0 {
		log.G(ctx).WithError(err).Warnf("remove old temporary mounts: %v", warnings)
	}
	if err := linkGVisorShim(); err != nil {
		return err
	}
	if err := images.CheckFiles(ctx); err != nil {
		return fmt.Errorf("check containerd's files: %w", err)
	}
	srv, err := server.New(ctx, config)
	if err != nil {
		return fmt.Errorf("start containerd: %w", err)
	}
	defer srv.Stop()
	if err := srv.Start(ctx); err != nil {
		return fmt.Errorf("start containerd: %w", err)
	}
	recovered := make(chan struct{})
	go func() {
		srv.Wait()
		close(recovered)
	}()
	select {
	case <-ctx.Done():
		return nil
	case <-recovered:
	}
	if err := image.EnsurePause(ctx, n); ctx.Err() != nil {
		return nil
	} else if err != nil {
		return fmt.Errorf("make the pause image: %w", err)
	}
	if err := images.SyncFolders(); err != nil {
		return err
	}
	supervisor.AddCheck("containerd's database", lostImages(images))
	if images.Rebuilt() {
		supervisor.ReadyBut("its database was damaged, so it was rebuilt; pulled images will be pulled again")
	} else {
		supervisor.Ready()
	}
	<-ctx.Done()
	return nil
}
