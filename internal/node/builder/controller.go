package builder

import (
	"context"
	"errors"
	"regexp"

	"github.com/containerd/containerd/v2/plugins/diff/walking"
	"github.com/moby/buildkit/cache/remotecache"
	inlinecache "github.com/moby/buildkit/cache/remotecache/inline"
	localcache "github.com/moby/buildkit/cache/remotecache/local"
	registrycache "github.com/moby/buildkit/cache/remotecache/registry"
	"github.com/moby/buildkit/client"
	"github.com/moby/buildkit/cmd/buildkitd/config"
	"github.com/moby/buildkit/control"
	"github.com/moby/buildkit/executor"
	"github.com/moby/buildkit/frontend"
	dockerfile "github.com/moby/buildkit/frontend/dockerfile/builder"
	"github.com/moby/buildkit/frontend/gateway"
	"github.com/moby/buildkit/frontend/gateway/forwarder"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/solver"
	"github.com/moby/buildkit/solver/bboltcachestorage"
	"github.com/moby/buildkit/solver/pb"
	"github.com/moby/buildkit/util/db/boltutil"
	"github.com/moby/buildkit/util/network/netproviders"
	buildkit "github.com/moby/buildkit/version"
	"github.com/moby/buildkit/worker"
	"github.com/moby/buildkit/worker/base"
	"github.com/moby/buildkit/worker/containerd"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/builder/buildcache"
	"kelp/internal/node/containerd/layer"
)

// The cache loses what was used longest ago when it is larger, or the disk fuller, than this.
const (
	maxCacheSize = 10 << 30
	minFreeSpace = 2 << 30
)

// newController puts BuildKit together as buildkitd does.
func newController(ctx context.Context, n *plan.Node) (*control.Controller, *base.Worker, error) {
	if err := openCache(ctx, n); err != nil {
		return nil, nil, err
	}
	w, err := newWorker(ctx, n)
	if err != nil {
		return nil, nil, err
	}
	workers := &worker.Controller{}
	sessions, sessionsErr := session.NewManager()
	cache, cacheErr := bboltcachestorage.NewStore(buildcache.Root + "/cache.db")
	history, historyErr := boltutil.Open(buildcache.Root+"/history.db", 0o600, nil)
	external, gatewayErr := gateway.NewGatewayFrontend(workers.Infos(), nil)
	if err := errors.Join(workers.Add(w), sessionsErr, cacheErr, historyErr, gatewayErr); err != nil {
		return nil, nil, err
	}
	builtIn := forwarder.NewGatewayForwarder(workers.Infos(), dockerfile.Build)
	controller, err := control.NewController(control.Opt{
		SessionManager: sessions, WorkerController: workers,
		Frontends: map[string]frontend.Frontend{"dockerfile.v0": builtIn, "gateway.v0": usualSyntax{builtIn, external}},
		ResolveCacheExporterFuncs: map[string]remotecache.ResolveCacheExporterFunc{
			"registry": registrycache.ResolveCacheExporterFunc(sessions, w.RegistryHosts),
			"local":    localcache.ResolveCacheExporterFunc(sessions),
			"inline":   inlinecache.ResolveCacheExporterFunc(),
		},
		ResolveCacheImporterFuncs: map[string]remotecache.ResolveCacheImporterFunc{
			"registry": registrycache.ResolveCacheImporterFunc(sessions, w.ContentStore(), w.RegistryHosts),
			"local":    localcache.ResolveCacheImporterFunc(sessions),
		},
		CacheManager: solver.NewCacheManager(ctx, "local", cache, worker.NewCacheResultStorage(workers)), CacheStore: cache,
		// A history would keep each build's logs and arguments on disk.
		HistoryDB: history, HistoryConfig: &config.HistoryConfig{MaxEntries: new(int64(0))},
		LeaseManager: w.LeaseManager(), ContentStore: w.ContentStore(), GarbageCollect: w.GarbageCollect, GracefulStop: ctx.Done(),
	})
	return controller, w, err
}

func newWorker(ctx context.Context, n *plan.Node) (*base.Worker, error) {
	opt, err := containerd.NewWorkerOpt(containerd.WorkerOptions{
		Root: buildcache.Root, Address: nodefs.ContainerdSocket, SnapshotterName: n.Snapshotter, Namespace: buildcache.Namespace,
		NetworkOpt: netproviders.Opt{Mode: "host"}, // Only its executor would use that, which is replaced.
	})
	if err != nil {
		return nil, err
	}
	// On a single ID, only this process and its steps see files' owners, and containerd does not.
	opt.Applier, opt.Differ = layer.Applier{Content: opt.ContentStore, AnyOwner: n.SingleID()}, walking.NewWalkingDiff(opt.ContentStore)
	opt.GCPolicy = []client.PruneInfo{{All: true, MaxUsedSpace: maxCacheSize, MinFreeSpace: minFreeSpace}}
	opt.BuildkitVersion = client.BuildkitVersion{Package: buildkit.Package, Version: buildkit.Version}
	if opt.Executor, opt.NetworkProviders, err = newExecutor(ctx, n); err != nil {
		return nil, err
	}
	if opt.RegistryHosts, err = newRegistryHosts(n); err != nil {
		return nil, err
	}
	return base.NewWorker(ctx, opt)
}

// usualSyntax answers a Dockerfile's line "# syntax=docker/dockerfile:1" with the frontend
// that is built in, and not with an image from Docker Hub.
type usualSyntax struct{ builtIn, external frontend.Frontend }

var usualFrontend = regexp.MustCompile(`^(docker\.io/)?docker/dockerfile(:(latest|1(\.\d+){0,2}))?(@sha256:\w+)?$`)

func (u usualSyntax) Solve(ctx context.Context, llb frontend.FrontendLLBBridge, exec executor.Executor, options map[string]string, inputs map[string]*pb.Definition, sessionID string, sessions *session.Manager) (*frontend.Result, error) {
	chosen := u.external
	// With this option set, the built-in one does not pass the build on again.
	if _, forwarded := options["cmdline"]; forwarded && usualFrontend.MatchString(options["source"]) {
		chosen = u.builtIn
	}
	return chosen.Solve(ctx, llb, exec, options, inputs, sessionID, sessions)
}
