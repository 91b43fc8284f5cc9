package client

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"kelp/internal/sys/health"
	"kelp/internal/sys/ready"
)

// Startup is the waits of a component's start, where there is nothing yet to
// watch. A long wait is reported with its cause.
type Startup struct {
	Pipe *ready.Pipe
	// Patience, if set, bounds all calls of AwaitOrWarn together.
	Patience time.Duration

	deadline time.Time
	gaveUp   []string
}

// Permanent marks the error of a check as one that no wait will mend.
func Permanent(err error) error { return permanent{err} }

type permanent struct{ error }

// Refused marks the error of a check as a denial of rights. That is common for a
// moment at a start. One that lasts is Permanent, unless AwaitOrWarn would go on anyway.
func Refused(err error) error { return refused{err} }

type refused struct{ error }

const refusalTime = 20 * time.Second

// Await returns once check succeeds, or fails for good.
func (s *Startup) Await(ctx context.Context, what string, check func(context.Context) error) error {
	return s.poll(ctx, what, time.Time{}, check)
}

// AwaitOrWarn is Await for what the user's own objects can hold up, as a webhook whose
// pod cannot run yet does. Out of patience, it goes on and says so: the user
// needs the cluster up to mend it.
func (s *Startup) AwaitOrWarn(ctx context.Context, what string, check func(context.Context) error) error {
	if s.deadline.IsZero() && s.Patience > 0 {
		s.deadline = time.Now().Add(s.Patience)
	}
	err := s.poll(ctx, what, s.deadline, check)
	if errors.As(err, new(permanent)) {
		return err
	} else if err != nil && ctx.Err() == nil {
		s.gaveUp = append(s.gaveUp, fmt.Sprintf("it gave up waiting for %s: %v", what, err))
	}
	return ctx.Err()
}

// Caveat adds a warning that holds for as long as the process runs.
func (s *Startup) Caveat(text string) {
	s.Pipe.AddCheck("the process", func(context.Context) health.Report { return health.Warning("%s", text) })
}

// Done reports the component as ready.
func (s *Startup) Done() { s.Pipe.ReadyBut(strings.Join(s.gaveUp, "; ")) }

func (s *Startup) poll(ctx context.Context, what string, deadline time.Time, check func(context.Context) error) error {
	const interval, reportEvery = 25 * time.Millisecond, 5 * time.Second
	reported := time.Now()
	var refusedSince time.Time
	for before := time.Duration(0); ; {
		began := time.Now()
		try, cancel := context.WithTimeout(ctx, time.Minute)
		err := check(try)
		cancel()
		if errors.As(err, new(refused)) && deadline.IsZero() {
			if refusedSince.IsZero() {
				refusedSince = time.Now()
			} else if time.Since(refusedSince) > refusalTime {
				err = Permanent(err)
			}
		}
		if errors.As(err, new(permanent)) {
			return fmt.Errorf("%s: %w", what, err)
		} else if err == nil || (!deadline.IsZero() && time.Now().After(deadline)) {
			return err
		}
		if time.Since(reported) > reportEvery {
			klog.InfoS("Still waiting", "for", what, "cause", err)
			s.Pipe.Waiting(fmt.Sprintf("%s: %v", what, err))
			reported = time.Now()
		}
		// On a slow host, asking at once again would starve what is being waited for.
		// One slow answer shows nothing: a server listens well before it serves.
		took := time.Since(began)
		pause := max(min(took, before, time.Second), interval)
		before = took
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pause):
		}
	}
}
