package direct

import (
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/direct"
	"kelp/internal/node/runtime/intercept"
	"kelp/internal/sys/tcpdiag"
)

const (
	// maxWaiting is how many direct sockets may wait for a pod's accept.
	maxWaiting = 4096
	sweepEvery = time.Second
	// ordinaryTime is how long the host's offers are refused for a connection that went on without one.
	ordinaryTime = 10 * time.Second
	// unseenTime is how long a client repeats the end of its handshake to a listener whose queue is full.
	// With a SYN cookie, the pod has no socket for it meanwhile.
	unseenTime = 2 * time.Minute
)

// port is a TCP port, for one kind of socket.
type port struct {
	number uint16
	ipv6   bool
}

// arrival is a connection to one of the pod's ports. The host's offer and the pod's accept may come in either order.
type arrival struct {
	since time.Time
	// settled is closed once host is final. That is the direct socket, or -1.
	settled chan struct{}
	host    int
	// offered is set once an offer is reserved, and claimed once an accept has the ordinary connection.
	offered, claimed bool
	// queued is set once a sweep has seen the ordinary connection.
	queued bool
}

func (a *arrival) isSettled() bool {
	select {
	case <-a.settled:
		return true
	default:
		return false
	}
}

// listen notes the port. Offers are taken only for such a one: a 32-bit program's
// calls do not come here, and its accept would miss the direct socket.
func (p *Pod) listen(call intercept.Call, fd int) intercept.Answer {
	p.mu.Lock()
	defer p.mu.Unlock()
	err := unix.Listen(fd, int(int32(call.Args[1])))
	if local := direct.FlowOf(fd).Local; err == nil {
		if onlyIPv6, err := unix.GetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_V6ONLY); err == nil && onlyIPv6 == 0 {
			delete(p.ports, port{local.Port(), false})
		}
		p.ports[port{local.Port(), local.Addr().Is6()}] = true
	}
	return intercept.Outcome(err)
}

// arrival returns the record of a connection. The caller holds p.mu.
func (p *Pod) arrival(flow direct.Flow) *arrival {
	if p.arrivals[flow] == nil {
		p.arrivals[flow] = &arrival{since: time.Now(), settled: make(chan struct{}), host: -1}
		if !p.sweeping {
			p.sweeping = true
			time.AfterFunc(sweepEvery, p.sweep)
		}
	}
	return p.arrivals[flow]
}

// reserveArrival takes an offer for a connection to the pod. settle is nil if it is too late for one.
func (p *Pod) reserveArrival(flow direct.Flow) (shown direct.Flow, settle func(host int)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch number := flow.Local.Port(); {
	case flow.Local.Addr().Is4() && p.ports[port{number, false}]:
		shown = flow
	case p.ports[port{number, true}]:
		mapped := func(a netip.AddrPort) netip.AddrPort {
			return netip.AddrPortFrom(netip.AddrFrom16(a.Addr().As16()), a.Port())
		}
		shown = direct.Flow{Local: mapped(flow.Local), Peer: mapped(flow.Peer)}
	default:
		return shown, nil
	}
	if a := p.arrivals[flow]; p.waiting >= maxWaiting || a != nil && (a.offered || a.isSettled()) {
		return shown, nil
	}
	a := p.arrival(flow)
	a.offered = true
	p.waiting++
	return shown, func(host int) {
		p.mu.Lock()
		defer p.mu.Unlock()
		a.host = host
		close(a.settled)
	}
}

// mayBeOffered is false for the clients that are pods of this node, and for those that another node has passed on.
func (p *Pod) mayBeOffered(client netip.Addr) bool {
	f := p.family(client)
	gateway := f.PodSlice(p.index).Addr().Next()
	return !f.Contains(client) || p.isRemotePod(client) || client == f.Client() || client == gateway
}

// claim returns the direct socket for a connection that was accepted, or -1. It may wait.
func (p *Pod) claim(fd int, flow direct.Flow) int {
	if !p.mayBeOffered(flow.Peer.Addr()) {
		return -1
	}
	expected := isMarked(fd, flow.Peer.Addr())
	p.mu.Lock()
	a := p.arrival(flow)
	a.claimed = true
	p.mu.Unlock()
	// Bytes on the ordinary connection mean that its other end has gone on without an offer.
	for deadline := time.Now().Add(direct.Patience); expected && time.Now().Before(deadline) && !direct.Await(fd, unix.POLLIN, 0); {
		select {
		case <-a.settled:
			expected = false
		case <-time.After(time.Millisecond):
		}
	}
	p.mu.Lock()
	if !a.offered && !a.isSettled() {
		close(a.settled)
	}
	p.mu.Unlock()
	<-a.settled
	p.mu.Lock()
	defer p.mu.Unlock()
	host := a.host
	if a.host = -1; a.offered && p.arrivals[flow] == a {
		delete(p.arrivals, flow)
		p.waiting--
	}
	return host
}

// sweep resets the direct sockets whose ordinary connections have left the queue unaccepted, as when a
// listener is closed. It sets no time limit, since a program that is computing may accept hours later.
func (p *Pod) sweep() {
	began := time.Now().Add(-sweepEvery / 2)
	p.mu.Lock()
	waiting := false
	for flow, a := range p.arrivals {
		if waiting = waiting || !a.claimed; a.claimed && !a.offered && time.Since(a.since) > ordinaryTime {
			delete(p.arrivals, flow)
		}
	}
	p.mu.Unlock()
	queued, listening := map[direct.Flow]bool{}, map[uint16]bool{}
	listed := waiting && p.inNetwork(func() error {
		sockets, err := tcpdiag.List(tcpdiag.Open | tcpdiag.Listening)
		for _, s := range sockets {
			if queued[direct.Flow(s)] = true; s.Peer.Port() == 0 {
				listening[s.Local.Port()] = true
			}
		}
		return err
	}) == nil

	p.mu.Lock()
	defer p.mu.Unlock()
	for flow, a := range p.arrivals {
		a.queued = a.queued || queued[flow]
		mayStillCome := !a.queued && listening[flow.Local.Port()] && time.Since(a.since) < unseenTime
		if listed && !queued[flow] && !mayStillCome && !a.claimed && a.isSettled() && a.since.Before(began) {
			delete(p.arrivals, flow)
			if p.waiting--; a.host >= 0 {
				drop(a.host)
			}
		}
	}
	if p.sweeping = len(p.arrivals) > 0; p.sweeping {
		time.AfterFunc(sweepEvery, p.sweep)
	}
}
