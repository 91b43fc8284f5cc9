package keeper

import (
	"context"
	"net"
	"net/http"
	"time"

	"kelp/internal/contract/nodefs"
	"kelp/internal/host/localregistry"
	"kelp/internal/sys/health"
	"kelp/internal/sys/unixsock"
)

// startMirrors copies the other control-plane nodes' registries into this one, until ctx ends.
func (k *keeper) startMirrors(ctx context.Context) {
	k.mu.Lock()
	sockets := k.box.Sockets
	k.mu.Unlock()
	mirrors := &localregistry.Mirrors{Images: k.launch.Cluster.Registry(), Node: &http.Transport{
		ResponseHeaderTimeout: time.Minute, IdleConnTimeout: time.Minute,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return unixsock.Dial(ctx, sockets, nodefs.ReplicasSocketName)
		},
	}}
	k.registry.mirrors.Store(mirrors)
	go func() {
		mirrors.Run(ctx)
		k.registry.mirrors.CompareAndSwap(mirrors, nil)
	}()
}

func (k *keeper) checkMirrors() (r health.Report) {
	if mirrors := k.registry.mirrors.Load(); mirrors != nil {
		for _, err := range mirrors.Failures() {
			r.Add(health.Warning("%v", err))
		}
	}
	return r
}

func (k *keeper) catchUpRegistry() error {
	if mirrors := k.registry.mirrors.Load(); mirrors != nil {
		return mirrors.CatchUp(k.stop.alive)
	}
	return nil
}

// CatchUpRegistry returns once the node's registry has all that was pushed on other nodes.
func (c Client) CatchUpRegistry(ctx context.Context) error {
	return c.do(ctx, request{Op: opCatchUpRegistry}, once)
}
