package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"kelp/internal/contract/config"
	"kelp/internal/host/keeper"
	"kelp/internal/host/state"
)

// Started is a cluster, or a node of another host's, that is up.
type Started struct {
	// WasRunning is set if other commands had started all of it.
	WasRunning bool
	// Applied names the settings that this command has changed on nodes that were running.
	Applied  []string
	Registry config.LocalRegistry
	// own are the nodes that this process started, the first node first.
	own []runningNode
}

// runningNode is a node that is up.
type runningNode struct {
	cluster state.Cluster
	config  config.Config
	// child is nil if another command started it.
	child *keeper.Child
	// canChange is set unless an older kelp runs it, and applied names the settings that were changed.
	canChange bool
	applied   []string
	// hasManifests is set once this command has applied them.
	hasManifests bool
}

// whileRunning returns a context that ends with the first node, if this process started it.
func (n runningNode) whileRunning(parent context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(parent)
	if n.child != nil {
		go func() {
			select {
			case <-n.child.Done():
				cancel(errors.New("the first node stopped"))
			case <-ctx.Done():
			}
		}()
	}
	return ctx, func() { cancel(nil) }
}

func (s *Started) add(n runningNode) {
	if n.child != nil {
		s.own, s.WasRunning = append(s.own, n), false
	}
}

// abort stops what this process started, the first node last.
func (s *Started) abort() {
	for _, n := range slices.Backward(s.own) {
		n.child.Abort()
	}
}

// detach lets the nodes outlive this process.
func (s *Started) detach() {
	for _, n := range slices.Backward(s.own) {
		n.child.Detach()
	}
}

// Hold waits for the end of a cluster in the foreground. It stops all nodes when
// ctx ends, when the first node does, or when any fails. Pods have their grace
// periods, until cutShort is closed.
func (s *Started) Hold(ctx context.Context, cutShort <-chan struct{}, p Progress) error {
	ended := make(chan error, len(s.own))
	for i, n := range s.own {
		go func() {
			<-n.child.Done()
			if err := n.child.Err(); i == 0 {
				ended <- err
			} else if err != nil {
				ended <- fmt.Errorf("node %s: %w", n.cluster.Name, err)
			}
		}()
	}
	select {
	case err := <-ended:
		s.stop(ctx, cutShort, p)
		return err
	case <-ctx.Done():
		done := p.Step("Stopping the cluster")
		s.stop(ctx, cutShort, p)
		done()
		return s.own[0].child.Err()
	}
}

func (s *Started) stop(ctx context.Context, cutShort <-chan struct{}, p Progress) {
	var nodes []state.Cluster
	children := map[state.Cluster]*keeper.Child{}
	for _, n := range s.own {
		select {
		case <-n.child.Done(): // Its successor, if any, is not ours to stop.
		default:
			nodes, children[n.cluster] = append(nodes, n.cluster), n.child
		}
	}
	if len(nodes) == 0 {
		return
	}
	ctx = context.WithoutCancel(ctx)
	// It cannot fail: ctx does not end, and a keeper that does not stop is ended.
	_ = stopNodes(ctx, nodes, cutShort, p, func(node state.Cluster) error {
		child := children[node]
		select {
		case <-child.Done():
			return nil
		default:
		}
		ctx, cancel := context.WithTimeout(ctx, exitTime)
		defer cancel()
		if client(node).Stop(ctx) == nil {
			select {
			case <-child.Done():
			case <-ctx.Done():
			}
		}
		child.Abort()
		return nil
	})
}
