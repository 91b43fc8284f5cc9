package probe

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"kelp/internal/host/systemd"
)

// Level says whether a check stands in the way of a cluster.
type Level string

// The levels of a check.
const (
	OK Level = "ok"
	// Warning means that a cluster runs, at a cost.
	Warning Level = "warning"
	Failed  Level = "failed"
)

// Check is one finding about the host.
type Check struct {
	Name   string `json:"name"`
	Level  Level  `json:"level"`
	Detail string `json:"detail"`
	Remedy string `json:"remedy,omitempty"`
}

func (c Check) String() string {
	if c.Remedy == "" {
		return c.Detail
	}
	return c.Detail + "; " + c.Remedy
}

// Refusal joins the checks that failed; it is nil if a cluster can run.
func Refusal(checks []Check) error {
	var errs []error
	for _, c := range checks {
		if c.Level == Failed {
			errs = append(errs, errors.New(c.String()))
		}
	}
	return errors.Join(errs...)
}

// passing are the checks whose result can change under a running cluster.
var passing = []string{spaceCheck, "logout", "swap", "SELinux"}

// PresentWarnings looks again at what Warnings leaves out, but for the free
// space. underSystemd says whether the cluster's cgroup is from the user's systemd.
func PresentWarnings(ctx context.Context, underSystemd bool) (warnings []string) {
	var c Capabilities
	c.Cgroups.EndsAtLogout = underSystemd && !systemd.Lingers(CurrentUser(ctx).Name)
	for _, check := range slices.Concat(c.checkLogout(), probePolicy().checks()) {
		warnings = append(warnings, check.String())
	}
	return warnings
}

// Warnings lists what running on this host costs for as long as a cluster runs.
func Warnings(checks []Check) []string {
	var warnings []string
	for _, c := range checks {
		if c.Level == Warning && !slices.Contains(passing, c.Name) {
			warnings = append(warnings, c.String())
		}
	}
	return warnings
}

// Snapshotter is the best way to store image layers here.
func (c Capabilities) Snapshotter() string {
	if c.Inside.Overlay.OK() {
		return "overlayfs"
	}
	return "native"
}

// RootRefusal is the check that fails for the host's real root, whose commands run as another account.
var RootRefusal = Check{"user", Failed,
	"kelp does not run as root: the node's root would be the host's root, and an escape from a pod would own the host",
	"run it as an ordinary user"}

// Checks judges the capabilities. What a failure kept from being tried is left out.
func (c Capabilities) Checks() []Check {
	if c.RealRoot {
		return []Check{RootRefusal}
	}
	checks := []Check{{"user", OK, fmt.Sprintf("%s (UID %d) on Linux %s", c.User, c.User.UID, c.Kernel), ""}, c.checkNamespaces()}
	if !c.Namespaces.OK() {
		return checks
	}
	checks = append(checks, c.checkIDs(), c.checkBlocks(), c.checkFolder())
	if c.Writable.OK() {
		checks = append(checks, c.checkMounts(), c.checkOverlay(), c.checkSpace())
	}
	checks = append(checks, c.checkNetwork())
	for _, note := range c.NetworkNotes {
		checks = append(checks, Check{"network", Warning, note, ""})
	}
	return slices.Concat(append(checks, c.checkCgroups()), c.checkCgroupGuard(), c.checkLogout(), []Check{c.checkAllowance()}, c.Limits.checks(), c.Policy.checks())
}

func (c Capabilities) checkNamespaces() Check {
	const name = "namespaces"
	if !c.Namespaces.OK() {
		return Check{name, Failed, "cannot create user, mount, PID and network namespaces: " + string(c.Namespaces),
			c.switchRemedy("in a container, ask for a seccomp profile that allows them; otherwise ask the admin to raise the sysctls user.max_*_namespaces")}
	}
	return Check{name, OK, "user, mount, PID and network namespaces can be created", ""}
}

func (c Capabilities) checkMounts() Check {
	const name = "mounts"
	if !c.Inside.Mounts.OK() {
		return Check{name, Failed, "cannot build the node's root: " + strings.ReplaceAll(string(c.Inside.Mounts), "\n", ", "),
			c.switchRemedy("in a container, kelp needs /proc and /sys unmasked and no seccomp filter: use --security-opt unmask=ALL --security-opt seccomp=unconfined with Podman, or procMount: Unmasked in a pod")}
	}
	return Check{name, OK, "tmpfs, proc, sysfs and cgroup2 can be mounted", ""}
}

const elsewhere = "set KELP_HOME to a folder of yours on a local disk"

func (c Capabilities) checkFolder() Check {
	const name = "state folder"
	switch {
	case !c.Writable.OK():
		return Check{name, Failed, fmt.Sprintf("cannot write to %s: %s", c.Folder, c.Writable), elsewhere}
	case !c.Inside.Sockets.OK():
		return Check{name, Failed, fmt.Sprintf("the file system of %s cannot hold a cluster: %s", c.Folder, c.Inside.Sockets), elsewhere}
	case !c.Inside.Exec.OK():
		return Check{name, Failed, fmt.Sprintf("%s is mounted noexec or forbids programs: %s", c.Folder, c.Inside.Exec), elsewhere}
	}
	return Check{name, OK, c.Folder, ""}
}

func (c Capabilities) checkOverlay() Check {
	const name = "image layers"
	if !c.Inside.Overlay.OK() {
		return Check{name, Warning,
			fmt.Sprintf("no overlays in %s (%s), so each container copies its whole image, which costs time and space", c.Folder, c.Inside.Overlay),
			elsewhere + ", on Linux 5.11 or later"}
	}
	return Check{name, OK, "overlayfs", ""}
}

const spaceCheck = "disk space"

func (c Capabilities) checkSpace() Check {
	const name, needed = spaceCheck, 1 << 30
	free := fmt.Sprintf("%.1f GiB free in %s", float64(c.FreeBytes)/(1<<30), c.Folder)
	if c.FreeBytes < 64<<20 {
		return Check{name, Failed, fmt.Sprintf("only %d MiB free in %s, too little for etcd", c.FreeBytes>>20, c.Folder), "free some space, or " + elsewhere}
	} else if c.FreeBytes < needed {
		return Check{name, Warning, "only " + free + ": below 256 MiB the node evicts pods and removes unused images", "free some space, or " + elsewhere}
	}
	return Check{name, OK, free, ""}
}

func (c Capabilities) checkNetwork() Check {
	const name = "network"
	switch {
	case c.Inside.NetworkFallback:
		return Check{name, Warning, string(c.Inside.Network), ""}
	case !c.Inside.Network.OK():
		return Check{name, Failed, string(c.Inside.Network), c.switchRemedy("")}
	}
	return Check{name, OK, "veth, nftables, conntrack and tproxy work", ""}
}
