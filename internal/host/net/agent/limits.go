package agent

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"kelp/internal/host/net/dns"
	"kelp/internal/host/net/quota"
	"kelp/internal/host/net/relay"
)

// MaxFlows is the limit on flows where descriptors are plenty.
const MaxFlows = 65536

const (
	minDescriptors = 1024
	// fixedDescriptors covers loops, inlets, control connections and pipes.
	fixedDescriptors = 96 + 2*2*relay.MaxPipes
)

// Limits share out the agent's descriptors, so that it never runs out.
type Limits struct {
	// Flows are TCP connections, UDP flows and pings, both ways, and listeners.
	Flows int
	// API is the connections to the API that do not count among Flows.
	API int
	// DNS is the queries in progress.
	DNS int
}

// LimitsFor derives the limits from the limit on open files.
func LimitsFor(descriptors uint64) (Limits, error) {
	// Go raises its soft limit to one below the hard one.
	if descriptors < minDescriptors-1 {
		return Limits{}, fmt.Errorf("the network needs %d open files, and the limit is %d; raise it with ulimit -n", minDescriptors, descriptors)
	}
	n := int(min(descriptors, 1<<20))
	l := Limits{API: min(128, n/32), DNS: min(256, n/32)}
	l.Flows = min(MaxFlows, (n-fixedDescriptors-2*l.API-dns.Descriptors*l.DNS)/2)
	return l, nil
}

// reportRefusals logs when flows are refused, but not each time.
func reportRefusals(ctx context.Context, flows *quota.Pool, guard *hostGuard) error {
	var reported uint64
	for tick := time.Tick(10 * time.Second); ; {
		select {
		case <-ctx.Done():
			return nil
		case <-tick:
		}
		guard.collectRefusals()
		if u := flows.Usage(); u.Refused > reported {
			slog.Warn("a pod or client went past its share of flows", "refused", u.Refused-reported, "open", u.Open, "limit", u.Limit)
			reported = u.Refused
		}
	}
}
