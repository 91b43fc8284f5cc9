// Package task runs pods' containers for containerd, with runc or crun. It stands in for
// containerd's manager of shims and, with package shim, for the runc shim: each spec is fitted
// to the node here, and a pod's own process does only what must outlive containerd.
// Containers of other runtimes go to upstream's manager.
//
// It publishes no events. CRI learns of an exit by waiting for it.
package task

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"github.com/containerd/containerd/v2/core/runtime"
	v2 "github.com/containerd/containerd/v2/core/runtime/v2"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/errdefs"
	runc "github.com/containerd/go-runc"
	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go/features"

	"kelp/internal/contract/nodefs"
	"kelp/internal/node/runtime/limits"
	"kelp/internal/node/runtime/proctree"
	"kelp/internal/node/runtime/shim"
	"kelp/internal/node/runtime/spec"
)

const (
	// Namespace is containerd's namespace for all that CRI runs.
	Namespace = "k8s.io"
	// RuntimeType is containerd's name for the runtime.
	RuntimeType = plugins.RuntimeRuncV2

	stateDir = nodefs.ContainerdState + "/kelp"
	// bundlesDir is not nodefs.Bundles, since upstream removes each folder there whose shim
	// it cannot reach. A link there leads to each bundle.
	bundlesDir = stateDir + "/bundles"
)

// Manager is containerd's runtime plugin.
type Manager struct {
	upstream *v2.TaskManager
	runtime  *runc.Runc
	features func() (*features.Features, error)
	ids      spec.IDs
	limits   limits.Node
	shims    *shims

	mu    sync.Mutex
	tasks map[string]*task
}

// NewManager takes over the containers that an earlier containerd has left. program is the path of runc or crun.
func NewManager(ctx context.Context, upstream *v2.TaskManager, program string, node limits.Node) (*Manager, error) {
	ids, err := spec.NodeIDs()
	if err := errors.Join(err, os.MkdirAll(bundlesDir, 0o711), os.MkdirAll(nodefs.Bundles, 0o711)); err != nil {
		return nil, err
	}
	m := &Manager{upstream: upstream, runtime: shim.Runtime(program), ids: ids, limits: node, tasks: map[string]*task{}}
	m.features = sync.OnceValues(func() (*features.Features, error) { return m.runtime.Features(ctx) })
	if m.shims, err = newShims(program, ids); err != nil {
		return nil, err
	}
	return m, m.recover(namespaces.WithNamespace(ctx, Namespace))
}

// recover finds the containers that still have their shims, and removes all others.
func (m *Manager) recover(ctx context.Context) error {
	found, err := m.shims.recover(ctx)
	if err != nil {
		return err
	}
	for p, containers := range found {
		for _, c := range containers {
			m.add(ctx, p, c)
		}
	}
	// A hidden one was being removed.
	bundles, err := filepath.Glob(filepath.Join(bundlesDir, Namespace, "*"))
	for _, bundle := range bundles {
		if id := filepath.Base(bundle); m.tasks[id] == nil {
			m.destroy(ctx, id)
			if err := removeBundle(id); err != nil {
				log.G(ctx).WithError(err).Warn("remove a container that has no shim")
			}
		}
	}
	return err
}

func (m *Manager) add(ctx context.Context, p *pod, c shim.Created) *task {
	t := newTask(context.WithoutCancel(ctx), m, p, c)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.tasks[c.ID] = t
	return t
}

func (m *Manager) find(ctx context.Context, id string) *task {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !OfPods(ctx) {
		return nil
	}
	return m.tasks[id]
}

// OfPods reports whether a call is in CRI's namespace.
func OfPods(ctx context.Context) bool {
	namespace, _ := namespaces.Namespace(ctx)
	return namespace == Namespace
}

// ID implements runtime.PlatformRuntime.
func (m *Manager) ID() string { return m.upstream.ID() }

// Create makes a container, and its pod's shim if it is the first.
func (m *Manager) Create(ctx context.Context, id string, opts runtime.CreateOpts) (_ runtime.Task, err error) {
	if opts.Runtime != RuntimeType || !OfPods(ctx) {
		return m.upstream.Create(ctx, id, opts)
	} else if opts.Checkpoint != "" {
		return nil, fmt.Errorf("restore a checkpoint: %w", errdefs.ErrNotImplemented)
	}
	bundle, err := v2.NewBundle(ctx, stateDir+"/work", bundlesDir, id, opts.Spec)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, removeBundle(id))
		}
	}()
	config, err := spec.Read(bundle.Path)
	if err != nil {
		return nil, err
	}
	p, err := m.shims.acquire(podOf(id, config))
	if err != nil {
		return nil, err
	}
	c := shim.Created{Container: shim.Container{ID: id, Bundle: bundle.Path, Stdio: shim.Stdio(opts.IO)}}
	if err = errors.Join(os.Symlink(bundle.Path, filepath.Join(nodefs.Bundles, id)), m.fit(&c.Container, config, opts)); err == nil {
		c.PID, err = p.Create(ctx, c.Container)
	}
	if err != nil {
		if errors.Is(err, shim.ErrNoAnswer) {
			m.destroy(ctx, id)
		}
		m.shims.release(ctx, p)
		return nil, err
	}
	return m.add(ctx, p, c), nil
}

// Get implements runtime.PlatformRuntime.
func (m *Manager) Get(ctx context.Context, id string) (runtime.Task, error) {
	if t := m.find(ctx, id); t != nil {
		return t, nil
	}
	return m.upstream.Get(ctx, id)
}

// Tasks implements runtime.PlatformRuntime.
func (m *Manager) Tasks(ctx context.Context, everyNamespace bool) ([]runtime.Task, error) {
	all, err := m.upstream.Tasks(ctx, everyNamespace)
	if err != nil || !everyNamespace && !OfPods(ctx) {
		return all, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, t := range m.tasks {
		all = append(all, t)
	}
	return all, nil
}

// Delete removes a container that is not running, and its pod's shim if it is the last.
func (m *Manager) Delete(ctx context.Context, id string) (*runtime.Exit, error) {
	t := m.find(ctx, id)
	if t == nil {
		return m.upstream.Delete(ctx, id)
	}
	exit, err := t.delete(ctx)
	if shimIsGone(err) {
		m.destroy(ctx, id)
		exit, err = t.Wait(ctx)
	}
	if err == nil {
		err = removeBundle(id)
	}
	if err != nil {
		return nil, err
	}
	m.mu.Lock()
	first := m.tasks[id] == t
	delete(m.tasks, id)
	m.mu.Unlock()
	if first {
		m.shims.release(ctx, t.pod)
	}
	return exit, nil
}

// destroy ends a container whose shim cannot. Without a cgroup, the runtime knows only its first process.
func (m *Manager) destroy(ctx context.Context, id string) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), shimTimeout)
	defer cancel()
	kill, cancelKill := context.WithTimeout(ctx, shim.KillTimeout)
	defer cancelKill()
	if err := errors.Join(
		proctree.KillRootedAt(kill, filepath.Join(bundlesDir, Namespace, id, "rootfs")),
		m.runtime.Delete(ctx, id, &runc.DeleteOpts{Force: true}),
	); err != nil {
		log.G(ctx).WithError(err).WithField("id", id).Warn("end a container whose shim has gone")
	}
}

// removeBundle also unmounts the container's root.
func removeBundle(id string) error {
	bundle := v2.Bundle{Path: filepath.Join(bundlesDir, Namespace, id)}
	return errors.Join(os.RemoveAll(filepath.Join(nodefs.Bundles, id)), bundle.Delete())
}
