package cluster

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"kelp/internal/contract/config"
	"kelp/internal/host/keeper"
	"kelp/internal/host/state"
	"kelp/internal/sys/version"
)

// attach waits for a node that another command runs, applies the settings that
// can change, and names those that cannot.
func attach(ctx context.Context, c state.Cluster, o UpOptions, p Progress) (runningNode, error) {
	status, unwell := awaitHealthy(ctx, c, o.patient, p)
	if status.Health == nil || ctx.Err() != nil {
		return runningNode{}, unwell
	}
	// The user needs the context, or other settings, to mend a cluster that has a problem.
	n, err := adopt(ctx, c, status, o, p)
	if unwell != nil && len(n.applied) > 0 {
		_, unwell = awaitHealthy(ctx, c, o.patient, p)
	}
	return n, errors.Join(err, unwell)
}

func adopt(ctx context.Context, c state.Cluster, status keeper.Status, o UpOptions, p Progress) (runningNode, error) {
	n := runningNode{cluster: c, config: status.Config, canChange: status.Revision > 0}
	if o.Foreground {
		return n, fmt.Errorf("cluster %q is already running, so it cannot run in the foreground; run %s first", c.Name, Command(c, "down"))
	}
	// The command that runs it may have made the folder only now.
	record, err := loadToStart(c, o)
	if err != nil {
		return n, err
	} else if record == nil {
		return n, keeper.ErrAbsent
	}
	wanted, err := o.Settings.apply(c, status.Config)
	if err != nil {
		return n, err
	}
	if err := errors.Join(checkFixed(c, record.Addresses, wanted.Network), o.checkRole(record, wanted)); err != nil {
		return n, err
	}
	if err := addContext(ctx, c, o); err != nil {
		return n, err
	}
	waiting := config.Changed(status.Config, wanted)
	if n.canChange {
		waiting = config.Changed(status.Config.Fixed(), wanted.Fixed())
		if !record.Role().IsWorker() {
			if err := n.applyManifestsFirst(ctx, o.Settings, p); err != nil {
				return n, err
			}
		}
		// A sibling's settings change with the first node's.
		if !record.Role().IsSibling() {
			if err := n.applySettings(ctx, o.Settings, p); err != nil {
				return n, err
			}
		}
	}
	restart := fmt.Sprintf("run %s, then this command again", Command(c, "down"))
	if len(waiting) > 0 {
		p.Note(fmt.Sprintf("these changed settings need a restart and are not in force: %s; %s", strings.Join(waiting, ", "), restart))
	}
	if status.Version != version.Kelp {
		p.Note(fmt.Sprintf("the cluster runs kelp %s, and this is %s; to switch, %s", status.Version, version.Kelp, restart))
	}
	return n, nil
}
