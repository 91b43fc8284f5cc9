package probe

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"kelp/internal/host/delegation"
	"kelp/internal/host/systemd"
	"kelp/internal/sys/cgroup"
)

// Cgroups is what the host delegates of cgroup v2.
type Cgroups struct {
	delegation.Offer
	// Failure is why it delegates nothing.
	Failure error
	// EndsAtLogout is set if the subtree goes when the user's last session does.
	EndsAtLogout bool
	// Unguarded is set if the node could change the cgroup that kelp was started in.
	Unguarded bool
}

func tryCgroups(ctx context.Context, u User) Cgroups {
	offer, err := delegation.Try(ctx)
	return Cgroups{Offer: offer, Failure: err, EndsAtLogout: offer.UnderSystemd && !systemd.Lingers(u.Name),
		Unguarded: err != nil && delegation.Unguarded()}
}

// limits pairs each kind of limit with what becomes of it without its controller.
var limits = []struct{ controller, name, without string }{
	{cgroup.CPU, "CPU", "CPU limits are rounded up to whole cores"},
	{cgroup.Memory, "memory", "memory limits are checked once a second, so a container can pass its limit before it is killed"},
	{cgroup.PIDs, "PID", "PID limits do not hold for a pod as a whole"},
}

// DescribeLimits says which of the pods' limits hold with these controllers.
func DescribeLimits(controllers []string) (text string, all bool) {
	var enforced, parts []string
	for _, l := range limits {
		if slices.Contains(controllers, l.controller) {
			enforced = append(enforced, l.name)
		} else {
			parts = append(parts, l.without)
		}
	}
	if last := len(enforced) - 1; last > 0 {
		enforced = []string{strings.Join(enforced[:last], ", ") + " and " + enforced[last]}
	}
	all = len(parts) == 0
	if len(enforced) > 0 {
		parts = slices.Insert(parts, 0, "the kernel enforces "+enforced[0]+" limits")
	}
	return strings.Join(parts, "; "), all
}

const delegateRemedy = `ask the admin for the lines "[Service]" and "Delegate=cpu cpuset io memory pids" in /etc/systemd/system/user@.service.d/delegate.conf`

func (c Capabilities) checkCgroups() Check {
	const name = "cgroups"
	g := c.Cgroups
	text, all := DescribeLimits(g.Controllers)
	switch {
	case all:
		return Check{Name: name, Level: OK, Detail: text + ", in " + map[delegation.Source]string{
			delegation.Inherited: "the cgroup that kelp was started in", delegation.Scope: "a scope of your systemd",
		}[g.Source]}
	case len(g.Controllers) > 0:
		return Check{Name: name, Level: Warning, Remedy: delegateRemedy,
			Detail: fmt.Sprintf("only some cgroup controllers are delegated (%s): %s", strings.Join(g.Controllers, ", "), text)}
	}
	check := Check{Name: name, Level: Warning, Detail: fmt.Sprintf("pods run without cgroups, since %v: %s", g.Failure, text)}
	switch {
	case errors.Is(g.Failure, delegation.ErrNoControllers):
		check.Remedy = delegateRemedy
	case errors.Is(g.Failure, delegation.ErrConfined), errors.Is(g.Failure, systemd.ErrAbsent):
		check.Remedy = "start kelp from a login of your own on a host with systemd, or alone in a delegated cgroup"
	}
	return check
}

func (c Capabilities) checkCgroupGuard() []Check {
	if !c.Cgroups.Unguarded {
		return nil
	}
	return []Check{{Name: "own cgroup", Level: Warning,
		Detail: "a privileged pod could lift the limits of the cgroup that kelp was started in, or freeze or kill all that runs there",
		Remedy: "ask the admin to mount " + cgroup.Mount + " with the option nsdelegate"}}
}

func (c Capabilities) checkLogout() []Check {
	if !c.Cgroups.EndsAtLogout {
		return nil
	}
	return []Check{{Name: "logout", Level: Warning,
		Detail: "a cluster runs under your systemd, which stops it at your last logout",
		Remedy: "to keep it running, run: loginctl enable-linger"}}
}
