package dns

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/coredns/coredns/request"
	"github.com/miekg/dns"
)

const (
	// maxAsking is short of what the agent takes from a node at once, and maxWaiting counts those too.
	maxAsking, maxWaiting = 200, 2000
	// outsideTime is a little longer than the agent waits for the host's servers.
	outsideTime = 6 * time.Second
)

// outside is the plugin that asks the agent. The plugin forward would fail a burst
// that the agent has no room for, and hold that room with its idle connections.
type outside struct {
	agent           netip.AddrPort
	asking, waiting chan struct{}
}

func newOutside(agent netip.AddrPort) outside {
	return outside{agent, make(chan struct{}, maxAsking), make(chan struct{}, maxWaiting)}
}

// Name is the plugin's.
func (outside) Name() string { return "outside" }

// ServeDNS answers one query.
func (o outside) ServeDNS(_ context.Context, w dns.ResponseWriter, query *dns.Msg) (int, error) {
	select {
	case o.waiting <- struct{}{}:
		defer func() { <-o.waiting }()
	default:
		return dns.RcodeServerFailure, errors.New("too many queries wait for the host's servers")
	}
	select {
	case o.asking <- struct{}{}:
		defer func() { <-o.asking }()
	case <-time.After(outsideTime):
		return dns.RcodeServerFailure, errors.New("the host's servers are too slow for this many queries")
	}
	conn, err := dns.DialTimeout((&request.Request{W: w}).Proto(), o.agent.String(), outsideTime)
	if err != nil {
		return dns.RcodeServerFailure, err
	}
	defer conn.Close()
	answer, _, err := (&dns.Client{Timeout: outsideTime}).ExchangeWithConn(query, conn)
	if err != nil {
		return dns.RcodeServerFailure, err
	}
	return dns.RcodeSuccess, w.WriteMsg(answer)
}
