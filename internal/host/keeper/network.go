package keeper

import (
	"context"

	"kelp/internal/sys/health"
)

// driver names the network driver, and so its program if it has one. The node must be up.
func (k *keeper) driver() string {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.link.Driver()
}

// checkDriver asks the program that carries the outgoing traffic.
func (k *keeper) checkDriver(ctx context.Context) health.Report {
	k.mu.Lock()
	link := k.link
	k.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, health.CheckTime)
	defer cancel()
	if err := link.AwaitDriver(ctx); err != nil {
		return health.Problem("%v; kelp down and kelp up start it anew", err)
	}
	return health.Report{}
}
