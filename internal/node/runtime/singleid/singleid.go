// Package singleid lets ordinary images run on a node that has only one user
// and one group. Every process keeps that ID, and is shown the one it wants.
//
// A seccomp filter hands the calls that read and change IDs to the pod's shim,
// which answers them from a model of the kernel's rules. That is enough for a
// server that drops root. A program that starts as another user also expects to
// own its files, so at that execve the process is moved into a user namespace
// that shows the one ID as that user. runc cannot do so itself, since it needs
// a root in every user namespace.
//
// The third part, a chown that does nothing, is inherited from containerd, and is
// in package boot. None of this separates the users of a container from each other.
package singleid

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"kelp/internal/node/runtime/intercept"
	"kelp/internal/node/runtime/spec"
	"kelp/internal/node/runtime/tracer"
)

// Applies reports whether a node with these IDs needs this package.
func Applies(node spec.IDs) bool { return len(node.UIDs) == 1 && node.UIDs[0].Size == 1 }

// Container keeps up the IDs of one container. The nil Container does nothing.
type Container struct {
	user specs.User
	home string
	// allowSetns is what the pod's own seccomp profile says of that call.
	allowSetns bool
	calls      []intercept.Syscall
	tracer     *tracer.Tracer
	table      *table
	namespaces *namespaces

	mu sync.Mutex
	// moving holds the moves under way, by thread.
	moving map[int]*move
}

// Fit rewrites s so that runc can carry it out with one ID, given a listener with
// the container's Feature. root is where its root is mounted.
func Fit(root string, s *specs.Spec, t *tracer.Tracer) (*Container, error) {
	user := s.Process.User
	s.Process.User = specs.User{Umask: user.Umask}
	dropOwnerOptions(s.Mounts)
	if spec.IsSandbox(s) {
		// No one asks who pause is, and its user would have had no capabilities.
		s.Process.Capabilities = &specs.LinuxCapabilities{}
		return nil, nil
	}
	if user.UID != 0 {
		if err := checkMovable(s.Linux.Seccomp); err != nil {
			return nil, fmt.Errorf("this node has a single ID, and cannot run the container as user %d: %w", user.UID, err)
		}
	}
	c := &Container{
		user: user, home: home(root, s.Mounts, user.UID), allowSetns: intercept.Allows(s.Linux.Seccomp, "setns"),
		table: newTable(initial(user)), moving: map[int]*move{}, calls: asked(user, s.Process.Capabilities), tracer: t,
	}
	c.FitProcess(s.Process)
	var err error
	if c.namespaces, err = newNamespaces(); err != nil {
		return nil, err
	}
	return c, nil
}

// Feature answers the container's calls about IDs.
func (c *Container) Feature(ctx context.Context) intercept.Feature {
	return intercept.Feature{Calls: c.calls, Answer: func(call intercept.Call) intercept.Answer { return c.answer(ctx, call) }}
}

// FitProcess rewrites a process that is to run in the container. CRI gives each
// the container's own user.
func (c *Container) FitProcess(p *specs.Process) {
	if c == nil {
		return
	}
	p.User = specs.User{Umask: p.User.Umask}
	// runc would fill in root's.
	if !slices.ContainsFunc(p.Env, func(v string) bool { return strings.HasPrefix(v, "HOME=") && v != "HOME=" }) {
		p.Env = append(p.Env, "HOME="+c.home)
	}
}

// Close lets go of a container that has ended.
func (c *Container) Close() {
	if c != nil {
		c.namespaces.close()
	}
}

// dropOwnerOptions removes options such as the gid=5 of devpts.
func dropOwnerOptions(mounts []specs.Mount) {
	for i := range mounts {
		mounts[i].Options = slices.DeleteFunc(mounts[i].Options, func(option string) bool {
			return strings.HasPrefix(option, "uid=") || strings.HasPrefix(option, "gid=")
		})
	}
}
