package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"kelp/internal/host/keeper"
	"kelp/internal/host/state"
	"kelp/internal/sys/lockfile"
)

const (
	// answerTime is how long a keeper may take to acknowledge a request.
	answerTime = 15 * time.Second
	// exitTime is how long it may take to end once its pods have; it has its own, shorter limit.
	exitTime = 90 * time.Second
)

// Down stops the cluster and keeps its data. It reports whether it was running.
// Pods have their grace periods, until cutShort is closed.
func Down(ctx context.Context, c state.Cluster, cutShort <-chan struct{}, p Progress) (wasRunning bool, err error) {
	record, err := load(c)
	siblings := slices.DeleteFunc(siblingsOf(c, p), func(s state.Cluster) bool { return !inUse(s) })
	if len(siblings) == 0 && !inUse(c) {
		return false, err
	}
	// What runs is stopped, whatever has become of its record.
	stop := func(node state.Cluster) error {
		lock, err := seize(ctx, node, client(node).Stop, p)
		if err == nil {
			lock.Close()
		}
		return err
	}
	done := p.Step("Stopping the " + record.Noun())
	if err := stopNodes(ctx, append([]state.Cluster{c}, siblings...), cutShort, p, stop); err != nil {
		return true, err
	}
	done()
	return true, nil
}

// killPods begins a stop that gives the pods no time, for a cluster whose data is to go.
func killPods(ctx context.Context, c state.Cluster, p Progress) {
	ctx, cancel := context.WithTimeout(ctx, answerTime)
	defer cancel()
	// Whatever does not answer is stopped by force later.
	_ = atOnce(append(siblingsOf(c, p), c), func(node state.Cluster) error { return client(node).CutShort(ctx) })
}

// seize takes the cluster's lock, stopping whatever keeper has it or gets it.
func seize(ctx context.Context, c state.Cluster, stop func(context.Context) error, p Progress) (*state.Lock, error) {
	began, answered := time.Now(), false
	for {
		lock, err := tryLock(c)
		if !errors.Is(err, lockfile.ErrHeld) {
			return lock, err
		}
		asking, cancel := context.WithTimeout(ctx, answerTime)
		err = stop(asking)
		cancel()
		answered = answered || !errors.Is(err, keeper.ErrAbsent)
		if ctx.Err() == nil && (errors.Is(err, context.DeadlineExceeded) || time.Since(began) > exitTime) {
			if err := keeper.Kill(c.Node()); err != nil {
				return nil, fmt.Errorf("cluster %q does not stop, and %w", c.Name, err)
			}
			p.Note("the cluster did not answer, so it was killed")
			began = time.Now()
		}
		if err := pause(ctx, c, answered); err != nil {
			return nil, err
		}
	}
}
