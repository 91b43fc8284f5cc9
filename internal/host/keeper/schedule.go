package keeper

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"os/exec"
	"strings"
	"time"

	"github.com/robfig/cron/v3"

	"kelp/internal/host/snapshots"
)

// SnapshotEntry is the first argument of a process that must save the snapshot that the
// schedule wants. The state folder and the cluster's name follow.
const SnapshotEntry = "internal-snapshot"

const (
	// clockEvery bounds a wait, since timers stand still while the host sleeps.
	clockEvery = time.Minute
	// settleTime lets the other nodes start before a missed snapshot is made up for.
	settleTime = 2 * time.Minute
)

// keepSchedule saves snapshots while the settings have a schedule. Without one, it
// wakes only when the status changes.
func (k *keeper) keepSchedule(ctx context.Context) {
	var upSince, notBefore time.Time
	for ctx.Err() == nil {
		s, changed := k.snapshot()
		up := s.State == Running || s.State == Degraded
		if up && upSince.IsZero() {
			upSince = time.Now()
		}
		var wake <-chan time.Time
		if up && s.Config.Snapshots.Schedule != "" {
			// The settings were checked.
			if times, err := s.Config.Snapshots.Times(); err == nil {
				next := times.Next(upSince)
				settled := upSince.Add(min(settleTime, times.Next(next).Sub(next)))
				wait := max(time.Until(k.snapshotDue(ctx, times)), time.Until(settled), time.Until(notBefore))
				if wait <= 0 {
					notBefore = k.saveScheduled(ctx)
					continue
				}
				wake = time.After(min(wait, clockEvery))
			}
		}
		select {
		case <-ctx.Done():
		case <-changed:
		case <-wake:
		}
	}
}

func (k *keeper) snapshotDue(ctx context.Context, times cron.Schedule) time.Time {
	h, now := snapshots.Load(k.launch.Cluster), time.Now()
	// The schedule is new, or the clock was set back.
	if h.Since.IsZero() || h.Since.After(now) {
		if err := snapshots.Update(ctx, k.launch.Cluster, func(h *snapshots.History) { h.Since = now.UTC() }); err != nil {
			k.log.Printf("note the start of the schedule: %v", err)
			return now
		}
		h.Since = now
	}
	return h.Due(times)
}

// saveScheduled runs the save in a process of its own, whose memory the host gets back.
// If a failure cannot be noted, as on a full disk, it returns the time for the next try.
func (k *keeper) saveScheduled(ctx context.Context) (notBefore time.Time) {
	c := k.launch.Cluster
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "/proc/self/exe", SnapshotEntry, string(c.Home), c.Name)
	cmd.Args[0], cmd.Stdout, cmd.Stderr = "kelp", &stdout, &stderr
	err := cmd.Run()
	for line := range strings.Lines(stdout.String()) {
		k.log.Printf("scheduled snapshot: %s", line)
	}
	// The next start makes up for one that a stop has cut short.
	if s, _ := k.snapshot(); err == nil || ctx.Err() != nil || s.State == Stopping {
		return time.Time{}
	}
	failure := errors.New(cmp.Or(strings.TrimSpace(stderr.String()), err.Error()))
	k.log.Printf("the scheduled snapshot failed: %v", failure)
	if err := snapshots.Update(ctx, c, func(h *snapshots.History) { h.Fail(snapshots.Schedule, failure, time.Now()) }); err != nil {
		k.log.Printf("note that failure: %v", err)
		return time.Now().Add(snapshots.Retry)
	}
	return time.Time{}
}
