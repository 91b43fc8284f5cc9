// Package delegation gives a node a subtree of cgroup v2 that the host has delegated
// to the user, and divides it:
//
//	kelp-keeper/   the keeper and the agent
//	kelp-node/     the root of the node's cgroup namespace
//	  system/      init, the components and the shims
//	  kubepods/    the kubelet's
//
// The node sees nothing above kelp-node, so it cannot move, freeze, limit or
// kill the processes that watch over it.
package delegation

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"

	"kelp/internal/host/systemd"
	"kelp/internal/sys/cgroup"
)

const (
	keeperLeaf = "kelp-keeper"
	nodeRoot   = "kelp-node"
)

// scopeTime bounds the wait for systemd.
const scopeTime = 2 * time.Minute

// Subtree is a delegated cgroup that kelp has divided.
type Subtree cgroup.Dir

// Take makes a subtree for a keeper, a child of this process that has started
// no process yet.
func Take(ctx context.Context, source Source, cluster string, keeper int) (Subtree, error) {
	pids := []int{keeper}
	if source == Inherited {
		pids = append(pids, os.Getpid())
	} else if err := startScope(ctx, cluster, keeper); err != nil {
		return "", err
	}
	dir, err := cgroup.Of(keeper)
	if err != nil {
		return "", err
	}
	if !dir.HoldsOnly(pids...) {
		return "", fmt.Errorf("%s holds other processes", dir)
	}
	tree := Subtree(dir)
	// A keeper that was killed leaves its cgroups.
	err = tree.Release()
	if err == nil {
		err = dir.Split(keeperLeaf, pids...)
	}
	if err == nil {
		// The agent relays every call of the API.
		err = dir.Sub(keeperLeaf).Prefer()
	}
	if err == nil {
		err = os.Mkdir(string(tree.Node()), 0o755)
	}
	if err != nil {
		return "", errors.Join(err, tree.Release())
	}
	return tree, nil
}

func startScope(ctx context.Context, cluster string, keeper int) error {
	ctx, cancel := context.WithTimeout(ctx, scopeTime)
	defer cancel()
	manager, err := systemd.Connect(ctx)
	if err != nil {
		return err
	}
	defer manager.Close()
	return manager.StartScope(ctx, fmt.Sprintf("kelp-%s-%d.scope", cluster, keeper), "kelp cluster "+cluster, keeper)
}

// Node is the cgroup that the node takes for its root.
func (t Subtree) Node() cgroup.Dir { return cgroup.Dir(t).Sub(nodeRoot) }

// InNode calls start with this process in the node's cgroup, so that a child's
// cgroup namespace is rooted there. clone3 could do that, but containers forbid it.
func (t Subtree) InNode(start func() error) error {
	if err := t.Node().Add(os.Getpid()); err != nil {
		return err
	}
	return errors.Join(start(), cgroup.Dir(t).Sub(keeperLeaf).Add(os.Getpid()))
}

// Release leaves the cgroup as kelp found it, once the node has ended. A cgroup
// that hands controllers down would take no process at the next start.
func (t Subtree) Release() error {
	dir, leaf := cgroup.Dir(t), cgroup.Dir(t).Sub(keeperLeaf)
	if err := errors.Join(t.Node().Remove(), dir.SwitchControllers("-")); err != nil {
		return err
	}
	for _, word := range leaf.Words("cgroup.procs") {
		if pid, err := strconv.Atoi(word); err == nil {
			_ = dir.Add(pid) // It may have ended. If it stays, remove says so.
		}
	}
	return leaf.Remove()
}
