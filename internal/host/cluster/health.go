package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/host/delegation"
	"kelp/internal/host/keeper"
	"kelp/internal/host/probe"
	"kelp/internal/host/state"
	"kelp/internal/sys/cgroup"
	"kelp/internal/sys/health"
	"kelp/internal/sys/supervise"
)

// hostChecks are what the command itself looks at, for a node that runs on this
// host. The record's settings are those in force.
func hostChecks(c state.Cluster, record *state.Record) []health.Check {
	return []health.Check{
		{Subject: "the disk of " + string(c.Home), Run: func(context.Context) health.Report { return checkDisk(c) }},
		{Subject: "the host's table of routes", Run: func(context.Context) health.Report { return checkRoutes(record) }},
	}
}

func checkDisk(c state.Cluster) health.Report {
	const evictBelow, warnBelow = 256 << 20, 1 << 30
	var disk unix.Statfs_t
	if unix.Statfs(c.Dir(), &disk) != nil || disk.Blocks == 0 {
		return health.Report{}
	}
	switch free := disk.Bavail * uint64(disk.Frsize); {
	case free < evictBelow:
		return health.Problem("the disk of %s is full, with %d MiB free, so pods are evicted and etcd may refuse writes; free some space, and the cluster recovers by itself", c.Home, free>>20)
	case free < warnBelow:
		return health.Warning("only %d MiB free in %s: below 256 MiB the node evicts pods; free some space", free>>20, c.Home)
	}
	return health.Report{}
}

// askNode returns the status of a node that runs on this host, with what all its
// parts and the host's checks found. Health is never nil.
func askNode(ctx context.Context, c state.Cluster) (keeper.Status, error) {
	s, err := client(c).Health(ctx)
	if err != nil {
		return s, err
	}
	if s.Health == nil {
		s.Health = new(health.Warning("an older kelp runs the cluster, and cannot ask its parts how they are; %s and %s switch to this one", Command(c, "down"), Command(c, "up")))
		if s.State != keeper.Running {
			s.Health.Add(health.Problem("it is %s", s.State))
		}
	}
	if record, err := load(c); err == nil {
		record.Config = s.Config
		blameMembership(ctx, c, record, s.Health)
		dropLostAddress(c, &s)
		// These come first, since a full disk is the cause of much else.
		found := health.Run(ctx, health.CheckTime, hostChecks(c, record)...)
		found.Add(*s.Health)
		underSystemd := s.Cgroups != nil && delegation.UnderSystemd(cgroup.Dir(s.Cgroups.Path))
		found.Add(health.Report{Warnings: probe.PresentWarnings(ctx, underSystemd)})
		s.Health = &found
	}
	if s.State == keeper.Running && len(s.Health.Problems) > 0 {
		s.State = keeper.Degraded
	}
	return s, nil
}

// noteStart says what the host costs a node that has just started, and what is
// wrong with it. Such a node is left running, since the user needs it to mend
// their own objects.
func noteStart(ctx context.Context, c state.Cluster, started keeper.Status, p Progress) {
	noteAll(p, started.Notes)
	for _, component := range started.Components {
		if component.Note != "" {
			p.Note(fmt.Sprintf("when the %s started, %s", component.Name, component.Note))
		}
	}
	if s, err := askNode(ctx, c); err == nil {
		noteAll(p, s.Health.Problems, s.Health.Warnings)
	}
}

func noteAll(p Progress, lists ...[]string) {
	for _, note := range slices.Concat(lists...) {
		p.Note(note)
	}
}

const (
	// problemTime is how long up waits for a problem to pass by itself.
	problemTime = 10 * time.Second
	askEvery    = 500 * time.Millisecond
)

// awaitHealthy waits until a node that another command runs has no problem. It
// waits for as long as ctx allows if it is patient, if ctx has no deadline, or while
// a process is being restarted. The status is valid if its Health is set, even with an error.
func awaitHealthy(ctx context.Context, c state.Cluster, patient bool, p Progress) (last keeper.Status, err error) {
	steps := newComponentProgress(p)
	_, limited := ctx.Deadline()
	for since, told := time.Now(), false; ; {
		s, err := askNode(ctx, c)
		switch {
		case ctx.Err() != nil && last.Health != nil:
			return last, fmt.Errorf("%w, and %w", context.Cause(ctx), unhealthy(c, last))
		case err != nil:
			return s, err
		case s.State == keeper.Running:
			steps.finish()
			noteAll(p, s.Health.Warnings)
			return s, nil
		case s.State == keeper.Starting || s.State == keeper.Stopping:
			noteAll(p, checkDisk(c).Problems)
			if _, err := client(c).AwaitRunning(ctx, steps.show); err != nil {
				return keeper.Status{}, steps.explain(err)
			}
			since = time.Now()
			continue
		}
		last = s
		if slices.ContainsFunc(s.Components, func(c supervise.Status) bool { return c.State != supervise.Running || c.CrashLoop }) {
			since = time.Now()
		} else if limited && !patient && time.Since(since) > problemTime {
			return s, unhealthy(c, s)
		}
		if !told {
			p.Note("waiting, since " + strings.Join(s.Health.Problems, ", and "))
			told = true
		}
		select {
		case <-ctx.Done():
		case <-time.After(askEvery):
		}
	}
}

func unhealthy(c state.Cluster, s keeper.Status) error {
	return errors.New(strings.Join(slices.Concat(
		[]string{fmt.Sprintf("%q runs, but is not healthy:", c.Name)},
		s.Health.Problems,
		[]string{"It is left running. For details: " + Command(c, "logs")},
	), "\n"))
}
