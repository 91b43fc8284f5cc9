// Package proctree does from /proc what a cgroup would do: it knows which
// processes belong to each container, adds up what they use, and kills them
// together. A process belongs to the container whose mount or cgroup namespace it
// is in, and failing that to the container of its parent.
//
// A Census follows all containers of a node, cheaply enough to be asked every
// second. A Tree serves one pod's shim, which must find every process of a
// container that has ended, even while containerd is down.
package proctree

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Tree tracks the containers below the calling process, which adopts their orphans.
type Tree struct {
	mu     sync.Mutex
	owners owners[Group]
}

// Group is the processes of one container in a Tree.
type Group struct{ tree *Tree }

// Add starts to track the container whose first process is pid.
func (t *Tree) Add(pid int) (*Group, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	g := &Group{tree: t}
	if err := t.owners.add(pid, g); err != nil {
		return nil, err
	}
	return g, nil
}

// Close stops tracking the container.
func (g *Group) Close() {
	g.tree.mu.Lock()
	defer g.tree.mu.Unlock()
	g.tree.owners.remove(g)
}

// PIDs lists the container's live processes, parents first.
func (g *Group) PIDs() []int {
	var pids []int
	for _, p := range g.tree.members(g) {
		if !p.dead {
			pids = append(pids, p.pid)
		}
	}
	return pids
}

// Kill kills the container's processes and returns when none is left.
func (g *Group) Kill(ctx context.Context) error {
	return killAll(ctx, func() []process { return g.tree.members(g) })
}

// KillStrays kills the descendants that belong to no container: orphans that
// have also left their container's namespaces. Call it only when no runtime
// is at work, since that would count as one.
func (t *Tree) KillStrays(ctx context.Context) error {
	return killAll(ctx, func() []process { return t.members(nil) })
}

// KillRootedAt kills every process whose root is the folder at path. It finds
// a container's processes when their shim is gone.
func KillRootedAt(ctx context.Context, path string) error {
	root, err := os.Stat(path)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return killAll(ctx, func() (found []process) {
		for _, pid := range numbersIn("/proc") {
			// The identity is read first, so that it is never a later owner's of the PID.
			p, ok := readProcess(pid)
			if its, err := os.Stat(procPath(pid, "root")); ok && err == nil && os.SameFile(root, its) {
				found = append(found, p)
			}
		}
		return found
	})
}

// killAll repeats until two searches in a row find no one. A search can miss a
// process that forks or changes parent meanwhile, and no event marks the end
// of processes that are not our children.
func killAll(ctx context.Context, find func() []process) error {
	for pause, clean := time.Millisecond, 0; ; {
		var alive []int
		for _, p := range find() {
			if !p.dead {
				p.signal(unix.SIGKILL)
				alive = append(alive, p.pid)
			}
		}
		if len(alive) == 0 {
			if clean++; clean == 2 {
				return nil
			}
			continue
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("processes %v are still there after SIGKILL: %w", alive, ctx.Err())
		case <-time.After(pause):
			pause, clean = min(2*pause, 100*time.Millisecond), 0
		}
	}
}

// members returns the processes of g, parents first.
func (t *Tree) members(g *Group) []process {
	t.mu.Lock()
	defer t.mu.Unlock()
	children := childLister()
	var found []process
	seen := map[int]bool{}
	var visit func(parent int, inherited *Group)
	visit = func(parent int, inherited *Group) {
		for _, pid := range children(parent) {
			p, ok := readProcess(pid)
			if !ok || seen[pid] {
				continue
			}
			seen[pid] = true
			owner := cmp.Or(t.owners.of(pid), inherited)
			if owner == g {
				found = append(found, p)
			}
			visit(pid, owner)
		}
	}
	visit(os.Getpid(), nil)
	return found
}
