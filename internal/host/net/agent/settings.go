package agent

import (
	"context"
	"errors"
	"log/slog"

	"kelp/internal/contract/plan"
	"kelp/internal/contract/ports"
)

// change acts on a change of the settings. wanted is the node's latest request,
// and the control loop waits meanwhile.
func (a *agent) change(ctx context.Context, c plan.Change, wanted []ports.Listener) error {
	before, next := a.Settings.Config.Network, c.Settings.Config.Network
	if c.Step == plan.Check {
		return a.publisher.Check(ctx, next, wanted, func() []ports.Held { return a.heldBySiblings(ctx) })
	}
	// Ports come first: another program may have taken one since the check, and
	// no connection has been ended yet.
	if err := a.publisher.Update(ctx, next, wanted); err != nil && c.Step == plan.Apply {
		_ = a.publisher.Update(ctx, before, wanted) // What fails is tried again, and is in the status.
		return err
	}
	a.Settings = c.Settings
	a.watchSiblings(ctx)
	a.guard.policy.Update(next)
	a.guard.publish(fromNode, a.publisher.Held())
	if err := errors.Join(a.guard.update(a.openBySettings()), a.proxy.UpdateInlets(ctx)); err != nil {
		return err
	}
	slog.Info("the settings have changed", "revision", c.Settings.Revision)
	a.endDeniedDirect(before, next)
	return errors.Join(a.publisher.EndDenied(ctx), a.proxy.EndDenied(ctx), a.guard.endDenied())
}
