// Package refusal counts the flows that the agent turns away by its rules, and
// logs some of them with the setting that would let them through.
package refusal

import (
	"cmp"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"kelp/internal/contract/ports"
)

// Reason is the rule that refused a flow.
type Reason string

// The reasons, for flows from the cluster and then for flows to it.
const (
	HostLoopback Reason = "HostLoopback"
	HostAddress  Reason = "HostAddress"
	DeniedRange  Reason = "DeniedRange"

	OtherUser      Reason = "OtherUser"
	OtherUserAtAPI Reason = "OtherUserAtAPI"
	SourceRange    Reason = "SourceRange"
)

// Flow is a connection, or a run of datagrams.
type Flow struct {
	Protocol ports.Protocol
	Src, Dst netip.AddrPort
}

func (r Reason) explain(f Flow) string {
	const stranger = "the client is another user's, or had closed its socket already"
	var why string
	switch r {
	case HostLoopback:
		why = fmt.Sprintf("the host's loopback is closed to the cluster; to open the port, add %d to network.hostLoopbackPorts", f.Dst.Port())
	case HostAddress:
		why = fmt.Sprintf("the host's own addresses are closed to the cluster; to open the port, add %d to network.hostLoopbackPorts", f.Dst.Port())
	case DeniedRange:
		why = fmt.Sprintf("the address is in a denied range; to open it, add %s to network.allowEgress", netip.PrefixFrom(f.Dst.Addr(), f.Dst.Addr().BitLen()))
	case OtherUser:
		why = stranger + "; network.publishToAllUsers admits other users"
	case OtherUserAtAPI:
		why = stranger + "; kelp login create gives another user a login"
	case SourceRange:
		why = "the client is outside the Service's loadBalancerSourceRanges; add its address there to admit it"
	}
	return fmt.Sprintf("%s from %s to %s: %s", f.Protocol, f.Src.Addr(), f.Dst, why)
}

// Count is the refusals for one reason.
type Count struct {
	Reason Reason `json:"reason"`
	Count  uint64 `json:"count"`
	// Last describes the latest one and its remedy, and At is its time.
	Last string    `json:"last"`
	At   time.Time `json:"at"`
}

// For each reason, the log gets a burst of lines and then one each lineEvery. A
// client that tries again and again gets one each repeatEvery.
const (
	burst       = 10
	lineEvery   = 10 * time.Second
	repeatEvery = time.Minute
)

// Log is safe for concurrent use. Its zero value is ready.
type Log struct {
	mu      sync.Mutex
	tallies map[Reason]*tally
}

type tally struct {
	count uint64
	last  Flow
	at    time.Time
	lines *rate.Limiter
	// logged has the flows of the last repeatEvery, without their source ports.
	logged map[Flow]time.Time
}

// Note records that f was refused.
func (l *Log) Note(reason Reason, f Flow) {
	if count, logged := l.note(reason, f, time.Now()); logged {
		slog.Warn("refused "+reason.explain(f), "reason", reason, "count", count)
	}
}

func (l *Log) note(reason Reason, f Flow, now time.Time) (count uint64, logged bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	t := l.tallies[reason]
	if t == nil {
		if l.tallies == nil {
			l.tallies = map[Reason]*tally{}
		}
		t = &tally{lines: rate.NewLimiter(rate.Every(lineEvery), burst), logged: map[Flow]time.Time{}}
		l.tallies[reason] = t
	}
	t.count, t.last, t.at = t.count+1, f, now
	f.Src = netip.AddrPortFrom(f.Src.Addr(), 0)
	if now.Sub(t.logged[f]) < repeatEvery || !t.lines.AllowN(now, 1) {
		return t.count, false
	}
	maps.DeleteFunc(t.logged, func(_ Flow, at time.Time) bool { return now.Sub(at) >= repeatEvery })
	t.logged[f] = now
	return t.count, true
}

// Counts lists the reasons for which any flow was refused.
func (l *Log) Counts() (counts []Count) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for reason, t := range l.tallies {
		counts = append(counts, Count{reason, t.count, reason.explain(t.last), t.at})
	}
	slices.SortFunc(counts, func(a, b Count) int { return cmp.Compare(a.Reason, b.Reason) })
	return counts
}
