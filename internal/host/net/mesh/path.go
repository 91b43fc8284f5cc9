package mesh

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/host/net/sock"
)

const (
	// safeMTU is taken to pass until the host's route or a probe says otherwise.
	safeMTU = 1280
	// leastMTU is as low as Linux lets ICMP bring a route.
	leastMTU = 552
	// probeEvery is how often a path that carries large packets is measured.
	probeEvery = 5 * time.Second
	// probeHeaderSize covers the kind, a spare byte, the MTU on trial and a nonce.
	probeHeaderSize = 12
)

// commonMTUs are tried besides the route's own, for a path that drops what is
// too large and says nothing.
var commonMTUs = []int{9000, 1500, 1492, 1450, 1420, 1400, 1350, safeMTU, 1000, leastMTU}

// path is the way to one UDP address.
type path struct {
	to  netip.AddrPort
	mtu atomic.Int32
	// used is set by any data, busy by a message that leastMTU would not hold, and
	// single once the host has refused to send a run of datagrams at once.
	used, busy, single atomic.Bool
	// toCut is how many more segments are sent singly, because the path loses datagrams.
	toCut atomic.Int32
	// assembly belongs to the receiver.
	assembly assembly

	mu    sync.Mutex
	route route
	// The last round of probes began at probed. Until it is judged it has a
	// nonce, and best is the largest MTU that has passed.
	probed time.Time
	nonce  uint64
	best   int
}

// route is what the host knows of a path. It is zero if the host has none.
type route struct {
	source netip.Addr
	mtu    int
}

func routeTo(to netip.AddrPort) route {
	fd, err := sock.Spec{Type: unix.SOCK_DGRAM}.Dial(netip.AddrPort{}, to)
	if err != nil {
		return route{}
	}
	defer unix.Close(fd)
	level, name := unix.SOL_IP, unix.IP_MTU
	if to.Addr().Is6() {
		level, name = unix.SOL_IPV6, unix.IPV6_MTU
	}
	mtu, _ := unix.GetsockoptInt(fd, level, name)
	return route{sock.Local(fd).Addr(), min(max(mtu, leastMTU), 1<<16-1)}
}

func newPath(to netip.AddrPort) *path {
	p := &path{to: to}
	p.mtu.Store(safeMTU)
	p.reroute()
	return p
}

// payload is what a datagram holds at an MTU.
func (p *path) payload(mtu int) int {
	if p.to.Addr().Is6() {
		return mtu - 48
	}
	return mtu - 28
}

// room is what a datagram holds now.
func (p *path) room() int { return p.payload(int(p.mtu.Load())) }

// reroute asks the host for its route again.
func (p *path) reroute() route {
	r := routeTo(p.to)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.route = r; r.mtu != 0 {
		p.mtu.Store(min(p.mtu.Load(), int32(r.mtu)))
	}
	return r
}

// probes judges the last round, and returns the datagrams of a new one if that
// is due. A round of which nothing came back says nothing about size.
func (p *path) probes(now time.Time) (probes [][]byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if now.Sub(p.probed) < tendEvery/2 {
		return nil
	}
	if p.nonce = 0; p.best != 0 {
		p.mtu.Store(min(p.mtu.Load(), int32(p.best)))
	}
	old, unknown, busy := now.Sub(p.probed) >= probeEvery, p.best == 0, p.busy.Load()
	if due := old && (unknown || busy) || unknown && busy; !due {
		return nil
	}
	p.busy.Store(false)
	p.probed, p.nonce, p.best = now, rand.Uint64()|1, 0
	for _, mtu := range slices.Compact(append([]int{p.route.mtu}, commonMTUs...)) {
		if mtu != 0 && mtu <= p.route.mtu {
			probe := make([]byte, p.payload(mtu))
			probe[0] = kindProbe
			le.PutUint16(probe[2:], uint16(mtu))
			le.PutUint64(probe[4:], p.nonce)
			probes = append(probes, probe)
		}
	}
	return probes
}

// echoed takes the answer to a probe: its header, with another kind.
func (p *path) echoed(echo []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(echo) != probeHeaderSize || p.nonce == 0 || le.Uint64(echo[4:]) != p.nonce {
		return
	}
	if mtu := int(le.Uint16(echo[2:])); mtu >= leastMTU && mtu <= p.route.mtu {
		p.best = max(p.best, mtu)
		p.mtu.Store(max(p.mtu.Load(), int32(mtu)))
	}
}
