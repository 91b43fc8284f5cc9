// Package health is how a part of a cluster says what is wrong with it now.
// A check runs only when a command asks, so it costs an idle cluster nothing and
// its answer is never stale.
//
// A process in the node adds its checks with ready.Pipe.AddCheck, the keeper in
// its method checks, and the command on the host in package cluster's hostChecks.
package health

import (
	"context"
	"fmt"
	"time"
)

// CheckTime is how long a check may take.
const CheckTime = 4 * time.Second

// Report is what a check found. Each entry is a sentence with the cause and, if
// there is one, the remedy. The zero Report means that all is well.
type Report struct {
	// Problems make the cluster unhealthy.
	Problems []string `json:"problems,omitempty"`
	// Warnings do not.
	Warnings []string `json:"warnings,omitempty"`
}

// Problem returns a report of one problem.
func Problem(format string, args ...any) Report {
	return Report{Problems: []string{fmt.Sprintf(format, args...)}}
}

// Warning returns a report of one warning.
func Warning(format string, args ...any) Report {
	return Report{Warnings: []string{fmt.Sprintf(format, args...)}}
}

// Add appends what another check found.
func (r *Report) Add(other Report) {
	r.Problems, r.Warnings = append(r.Problems, other.Problems...), append(r.Warnings, other.Warnings...)
}

// Check looks at one thing.
type Check struct {
	// Subject completes the sentence "... does not answer", as "etcd" does.
	Subject string
	Run     func(context.Context) Report
}

// Run runs the checks at once, and joins their reports in order. One that has
// not returned within limit is a problem, and is not waited for.
func Run(ctx context.Context, limit time.Duration, checks ...Check) Report {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	answers := make([]chan Report, len(checks))
	for i, check := range checks {
		answers[i] = make(chan Report, 1)
		go func() {
			// A late report would only say that the time was up.
			if r := check.Run(ctx); !expired(ctx) {
				answers[i] <- r
			}
		}()
	}
	var all Report
	for i, answer := range answers {
		select {
		case r := <-answer:
			all.Add(r)
		case <-ctx.Done():
			if len(answer) > 0 {
				all.Add(<-answer)
			} else {
				all.Add(Problem("%s does not answer within %s", checks[i].Subject, limit))
			}
		}
	}
	return all
}

// expired goes by the clock, since a connection's deadline can fire before the context's.
func expired(ctx context.Context) bool {
	deadline, _ := ctx.Deadline()
	return ctx.Err() != nil || !time.Now().Before(deadline)
}
