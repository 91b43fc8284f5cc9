package cluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"kelp/internal/keeper"
	"kelp/internal/lockfile"
	"kelp/internal/state"
)

const (
	// answerTime is how long a keeper may take to acknowledge a request.
	answerTime = 15 * time.Second
	// exitTime is how long it may then take to end; it has its own, shorter limit.
	exitTime = 90 * time.Second
)

// Down stops the cluster and keeps its data. It reports whether it was running.
func Down(ctx context.Context, c state.Cluster, p Progress) (wasRunning bool, err error) {
	record, err := load(c)
	siblings := slices.DeleteFunc(c.Siblings(), func(s state.Cluster) bool { return !lockfile.Held(s.Node().Lock()) })
	if len(siblings) == 0 && !lockfile.Held(c.Node().Lock()) {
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
	if err := atOnce(siblings, stop); err != nil {
		return true, err
	}
	if err := stop(c); err != nil {
		return true, err
	}
	done()
	return true, nil
}

// seize takes the cluster's lock, stopping whatever keeper has it or gets it.
func seize(ctx context.Context, c state.Cluster, stop func(context.Context) error, p Progress) (*os.File, error) {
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
