// Package shim is containerd's runc shim for a rootless node. It wraps
// upstream's task service: specs are rewritten before runc reads them, and a
// container's processes are found in /proc when it ends.
package shim

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"

	"github.com/containerd/cgroups/v3"
	"github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2/manager"
	"github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2/task"
	"github.com/containerd/containerd/v2/pkg/shim"
	"github.com/containerd/containerd/v2/pkg/shutdown"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/log"
	"github.com/containerd/plugin"
	"github.com/containerd/plugin/registry"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/nodefs"
	"kelp/internal/node/runtime/priority"
	"kelp/internal/node/runtime/proctree"
	"kelp/internal/node/runtime/singleid"
	"kelp/internal/node/runtime/spec"
	"kelp/internal/node/runtime/step"
	"kelp/internal/node/runtime/tracer"
	"kelp/internal/sys/cgroup"
)

// Main runs the shim as its command line says, and exits if that fails.
func Main(ctx context.Context) {
	if len(os.Args) > 1 && os.Args[1] == tracer.Entry {
		tracer.Serve(os.Stdin, os.Stdout)
		return
	}
	// Containers, execs and a build's steps all descend from this process.
	if err := priority.Lower(os.Getpid()); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	if os.Args[0] == nodefs.StepRunner {
		os.Exit(step.Main(ctx, os.Args[1:]))
	}
	ids, err := spec.NodeIDs()
	if err != nil {
		fmt.Fprintln(os.Stderr, "read the node's ID map:", err)
		os.Exit(1)
	}
	// A shim mostly waits, and each core that Go may use has its own stock of memory.
	// With a single ID, it answers its containers' system calls.
	if !singleid.Applies(ids) {
		runtime.GOMAXPROCS(1)
	}
	runtime.MemProfileRate = 0
	started := exitIfNeverStarted()
	// Upstream's packages register the daemon's plugins as they are imported.
	registry.Reset()
	registry.Register(&plugin.Registration{
		Type:     plugins.TTRPCPlugin,
		ID:       "task",
		Requires: []plugin.Type{plugins.EventPlugin, plugins.InternalPlugin},
		InitFn: func(ic *plugin.InitContext) (any, error) {
			started()
			return initTasks(ic, ids)
		},
	})
	shim.RunShim(ctx, lifecycle{manager.NewShimManager(plugins.RuntimeRuncV2)})
}

func initTasks(ic *plugin.InitContext, ids spec.IDs) (any, error) {
	publisher, err := ic.GetByID(plugins.EventPlugin, "publisher")
	if err != nil {
		return nil, err
	}
	stopper, err := ic.GetByID(plugins.InternalPlugin, "shutdown")
	if err != nil {
		return nil, err
	}
	controllers := cgroup.OfNode()
	// With memory under cgroup v1, upstream finds nothing to watch in the node's v2, and
	// that is the quicker way: with none to see, it searches all mounts for each container.
	if len(controllers) > 0 || !hasMemoryUnderV1() {
		if err := hideCgroups(); err != nil {
			return nil, err
		}
	}
	upstream, err := task.NewTaskService(ic.Context, publisher.(shim.Publisher), stopper.(shutdown.Service))
	if err != nil {
		return nil, err
	}
	return newService(ic.Context, upstream, stopper.(shutdown.Service), ids, controllers)
}

func hasMemoryUnderV1() bool {
	v1, _, err := cgroups.ParseCgroupFileUnified("/proc/self/cgroup")
	return err == nil && v1[cgroup.Memory] != ""
}

// hideCgroups makes upstream believe that no cgroups are mounted. It would
// spend one of the user's 128 inotify instances on each container and, where
// that has no cgroup of its own, report the login's OOM kills as the container's.
// It looks once, so that look is made from a thread with another root.
func hideCgroups() error {
	// The thread below is thrown away, so it must not be the caller's, the main one.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		err := unix.Unshare(unix.CLONE_FS)
		if err == nil {
			err = unix.Chroot(".")
		}
		cgroups.Mode()
		done <- os.NewSyscallError("hide cgroups", err)
	}()
	err := <-done
	if err == nil && cgroups.Mode() != cgroups.Unavailable {
		return errors.New("hide cgroups: containerd has looked for them already, or looks more than once")
	}
	return err
}

// lifecycle starts shims, and cleans up after those that died.
type lifecycle struct{ shim.Shim }

// Stop also kills the processes that runc cannot find without a cgroup.
func (l lifecycle) Stop(ctx context.Context, id string) (shim.StopStatus, error) {
	bundle, err := os.Getwd()
	if err == nil {
		kill, cancel := context.WithTimeout(ctx, killTimeout)
		defer cancel()
		err = proctree.KillRootedAt(kill, filepath.Join(filepath.Dir(bundle), id, "rootfs"))
	}
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		log.G(ctx).WithError(err).Warn("kill the container's processes")
	}
	return l.Shim.Stop(ctx, id)
}
