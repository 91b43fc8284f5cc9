package task

import (
	"fmt"
	"path/filepath"

	"github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/runtime"
	"github.com/containerd/typeurl/v2"
	specs "github.com/opencontainers/runtime-spec/specs-go"

	"kelp/internal/node/runtime/direct"
	"kelp/internal/node/runtime/intercept"
	"kelp/internal/node/runtime/limits"
	"kelp/internal/node/runtime/pidlimit"
	"kelp/internal/node/runtime/remap"
	"kelp/internal/node/runtime/shim"
	"kelp/internal/node/runtime/singleid"
	"kelp/internal/node/runtime/spec"
	"kelp/internal/sys/cgroup"
)

// fit mounts a container's root, rewrites its spec for the node, and notes in c what is left to the shim.
func (m *Manager) fit(c *shim.Container, config *specs.Spec, opts runtime.CreateOpts) error {
	if err := m.checkFeatures(config); err != nil {
		return err
	}
	if opts.TaskOptions != nil && opts.TaskOptions.GetValue() != nil {
		var o options.Options
		if err := typeurl.UnmarshalTo(opts.TaskOptions, &o); err != nil {
			return err
		}
		c.IOUID, c.IOGID = int(o.IoUid), int(o.IoGid)
	}
	if err := mount.All(opts.Rootfs, filepath.Join(c.Bundle, "rootfs")); err != nil {
		return fmt.Errorf("mount the container's root: %w", err)
	} else if err := remap.Container(c.Bundle, config); err != nil {
		return err
	}
	if c.SingleID = singleid.Applies(m.ids); !c.SingleID {
		if err := spec.CheckUser(config, m.ids); err != nil {
			return err
		}
	}
	if err := m.fitLimits(c, config); err != nil {
		return err
	}
	c.Pause, c.DirectSockets = spec.IsSandbox(config), direct.Asks(config)
	spec.AllowPing(config, m.ids)
	spec.NarrowSandbox(config)
	spec.LowerVersion(config)
	return spec.Write(c.Bundle, config)
}

func (m *Manager) fitLimits(c *shim.Container, config *specs.Spec) error {
	pids, err := pidlimit.Load()
	if err != nil {
		return err
	}
	c.MaxProcesses, c.PIDMax = pids.ForUser(config), pids.PIDMax(config)
	pidlimit.Cap(config.Process, c.MaxProcesses)
	// Programs stay on the cores that the monitor gives them. Their calls
	// succeed, since many give up if they cannot choose a core.
	if !m.limits.Controls(cgroup.CPU) && limits.Of(config).Narrows(m.limits.CPUs) {
		intercept.Ignore(config.Linux, "sched_setaffinity")
	}
	covered, err := limits.Mount(config, c.Bundle, m.limits)
	if err != nil {
		return fmt.Errorf("show the container its limits: %w", err)
	}
	c.CgroupType = covered && needsCgroupType(config)
	spec.FitCgroups(config, m.limits.Controllers)
	c.Cgroup = config.Linux.CgroupsPath
	return nil
}

// needsCgroupType reports whether a container whose files cover the mount of cgroup v2
// should be told that the mount is still there. Since Java 25, a JVM reads no limit
// otherwise. A container that may run containers itself keeps its one listener for them.
func needsCgroupType(config *specs.Spec) bool {
	return limits.Of(config).Memory > 0 && len(config.Linux.MaskedPaths) > 0 &&
		(config.Linux.Seccomp == nil || config.Linux.Seccomp.ListenerPath == "") && intercept.Available() == nil
}
