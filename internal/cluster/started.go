package cluster

import (
	"context"
	"fmt"
	"sync"

	"kelp/internal/config"
	"kelp/internal/keeper"
	"kelp/internal/state"
)

// Started is a cluster, or a node of another host's, that is up.
type Started struct {
	// WasRunning is set if other commands had started all of it.
	WasRunning bool
	// own are the nodes that this process started, the first node first.
	own []runningNode
}

// runningNode is a node that is up.
type runningNode struct {
	cluster state.Cluster
	config  config.Config
	// child is nil if another command started it.
	child *keeper.Child
}

func (s *Started) add(n runningNode) {
	if n.child != nil {
		s.own, s.WasRunning = append(s.own, n), false
	}
}

// Hold waits for the end of a cluster in the foreground. It stops all nodes when
// ctx ends, when the first node does, or when any fails.
func (s *Started) Hold(ctx context.Context, p Progress) error {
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
		s.stop(ctx)
		return err
	case <-ctx.Done():
		done := p.Step("Stopping the cluster")
		s.stop(ctx)
		done()
		return s.own[0].child.Err()
	}
}

func (s *Started) stop(ctx context.Context) {
	stop := func(n runningNode) {
		select {
		case <-n.child.Done():
			return // Its successor, if any, is not ours to stop.
		default:
		}
		if client(n.cluster).Stop(context.WithoutCancel(ctx)) != nil {
			n.child.Abort()
		}
		<-n.child.Done()
	}
	var siblings sync.WaitGroup
	for _, n := range s.own[1:] {
		siblings.Go(func() { stop(n) })
	}
	siblings.Wait()
	stop(s.own[0])
}
