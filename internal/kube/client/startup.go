package client

import (
	"context"
	"fmt"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"kelp/internal/ready"
)

// Startup is the waits of a component's start, where there is nothing yet to
// watch. A long wait is reported with its cause.
type Startup struct {
	Pipe *ready.Pipe
	// Patience, if set, bounds all calls of Hope together.
	Patience time.Duration

	deadline time.Time
	caveats  []string
}

// Await returns once check succeeds.
func (s *Startup) Await(ctx context.Context, what string, check func(context.Context) error) error {
	return s.poll(ctx, what, time.Time{}, check)
}

// Hope is Await for what the user's own objects can hold up, as a webhook whose
// pod cannot run yet does. Out of patience, it goes on with a caveat: the user
// needs the cluster up to mend it.
func (s *Startup) Hope(ctx context.Context, what string, check func(context.Context) error) error {
	if s.deadline.IsZero() && s.Patience > 0 {
		s.deadline = time.Now().Add(s.Patience)
	}
	err := s.poll(ctx, what, s.deadline, check)
	if err != nil && ctx.Err() == nil {
		s.Caveat(fmt.Sprintf("it gave up waiting for %s: %v", what, err))
	}
	return ctx.Err()
}

// Caveat adds something that the user should know.
func (s *Startup) Caveat(text string) { s.caveats = append(s.caveats, text) }

// Done reports the component as ready.
func (s *Startup) Done() { s.Pipe.ReadyBut(strings.Join(s.caveats, "; ")) }

func (s *Startup) poll(ctx context.Context, what string, deadline time.Time, check func(context.Context) error) error {
	const interval, reportEvery = 25 * time.Millisecond, 5 * time.Second
	reported := time.Now()
	for before := time.Duration(0); ; {
		began := time.Now()
		try, cancel := context.WithTimeout(ctx, time.Minute)
		err := check(try)
		cancel()
		if err == nil || (!deadline.IsZero() && time.Now().After(deadline)) {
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
