package uplink

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"kelp/internal/contract/config"
	"kelp/internal/contract/ports"
	"kelp/internal/host/net/agent"
	"kelp/internal/host/net/refusal"
)

func (r *rig) refusals(reason refusal.Reason) refusal.Count {
	all := r.status().Refusals
	if i := slices.IndexFunc(all, func(c refusal.Count) bool { return c.Reason == reason }); i >= 0 {
		return all[i]
	}
	return refusal.Count{}
}

func (r *rig) awaitLog(want string) {
	r.Helper()
	r.eventually("the log has "+want, func() bool { return strings.Contains(r.log.String(), want) })
}

func TestHostsOwnAddressesAreClosed(t *testing.T) {
	t.Parallel()
	for _, driver := range append([]config.Driver{config.DriverBuiltin}, tapDrivers...) {
		t.Run(string(driver), func(t *testing.T) { checkHostClosed(t, driver) })
	}
}

func checkHostClosed(t *testing.T, driver config.Driver) {
	const closed, allowed, published, onLoopback = 5433, 5432, 8080, 8081
	excepted := ip("198.51.100.9")
	r := newRig(t, rigOptions{prepare: offerTun, Network: config.Network{
		Driver: driver, PublishAddress: netip.IPv6Unspecified(), HostLoopbackPorts: []uint16{allowed},
		AllowEgress: []netip.Prefix{prefix("198.51.100.9/32"), prefix("192.0.2.0/24")},
	}})
	networks := []string{"tcp", "udp"}
	// refused shows that a server answers the host itself, and refuses a pod.
	refused := func(to netip.AddrPort) {
		r.Helper()
		for _, network := range networks {
			r.hears("hello\n")(r.dial(r.user, network, anyone, to))
			r.fails(syscall.ECONNREFUSED)(r.fromPod(network, to))
		}
	}
	reached := func(to netip.AddrPort) {
		r.Helper()
		for _, network := range networks {
			r.reaches(network, to)
		}
	}
	r.serve(r.host, closed, echo)
	r.serve(r.host, allowed, echo)
	r.serve(r.peer, closed, echo)
	own := []netip.Addr{r.host.IPv4, r.host.IPv6}
	for i, a := range own {
		r.serveUDP(r.host, at(a, closed), echoUDP)
		r.serveUDP(r.host, at(a, allowed), echoUDP)
		r.serveUDP(r.peer, at(r.peerAddresses()[i], closed), echoUDP)
		reached(at(r.peerAddresses()[i], closed))
		reached(at(a, allowed))
		refused(at(a, closed))
	}
	if got := r.refusals(refusal.HostAddress); got.Count != 4 || r.status().Flows.Refused != 4 {
		t.Errorf("after four refusals, the agent has %+v", r.status())
	}
	r.awaitLog(fmt.Sprintf("refused UDP from %s to %s: the host's own addresses are closed to the cluster; to open the port, add %d to network.hostLoopbackPorts",
		pod6, at(r.host.IPv6, closed), closed))

	// A port is open while it is published, and only at the addresses where it is.
	r.serve(r.node, 7, echo)
	r.serveUDP(r.node, at(pod4, 7), echoUDP)
	var listeners []ports.Listener
	for _, protocol := range []ports.Protocol{ports.TCP, ports.UDP} {
		l := ports.Listener{Protocol: protocol, Port: published, Targets: []netip.AddrPort{at(pod4, 7)}}
		narrow := l
		narrow.Port, narrow.HostIP = onLoopback, loopback4
		listeners = append(listeners, l, narrow)
	}
	r.publish(listeners...)
	r.serveUDP(r.host, at(r.host.IPv4, onLoopback), echoUDP)
	r.hears("hello\n")(r.dial(r.user, "udp", anyone, at(r.host.IPv4, onLoopback)))
	r.fails(syscall.ECONNREFUSED)(r.fromPod("udp", at(r.host.IPv4, onLoopback)))
	for _, a := range own {
		reached(at(a, published))
	}
	r.publish()
	r.serve(r.host, published, echo)
	r.serveUDP(r.host, at(r.host.IPv4, published), echoUDP)
	refused(at(r.host.IPv4, published))

	// An address is closed for as long as the host has it, to an open flow too.
	peerRuns := func(script string) { must(r.peer.Root().Run(r.Context(), "sh", "-ec", script))(t) }
	for _, p := range []netip.Prefix{prefix("192.0.2.200/24"), netip.PrefixFrom(r.peer.IPv6.Next().Next(), 64)} {
		to, add := at(p.Addr(), closed), fmt.Sprintf("ip address add %s dev eth0 nodad", p)
		peerRuns(add)
		r.serveUDP(r.peer, to, echoUDP)
		reached(to)
		open := must(r.fromPod("udp", to))(t)
		r.hears("hello\n")(open, nil)

		r.root(add)
		r.serveUDP(r.host, to, echoUDP)
		r.eventually("the open flow is refused", func() bool {
			r.check(open.SetDeadline(time.Now().Add(200 * time.Millisecond)))
			_, err := ask(open, nil)
			return errors.Is(err, syscall.ECONNREFUSED)
		})
		refused(to)
		r.root(fmt.Sprintf("ip address del %s dev eth0", p))
		r.eventually("the address is the peer's again", func() bool { return r.tryEcho(to) == nil })
	}

	// A whole range can be local, and only an exception for one address opens that.
	r.root("ip route add local 198.51.100.0/24 dev lo")
	r.serveUDP(r.host, at(excepted, closed), echoUDP)
	r.serveUDP(r.host, at(excepted.Next(), closed), echoUDP)
	r.signal(agent.Entry, syscall.SIGKILL)
	r.eventually("the next agent serves", func() bool { return strings.Count(r.log.String(), "INFO serving") == 2 })
	reached(at(excepted, closed))
	refused(at(excepted.Next(), closed))
}

// A stand-in for pasta that never opens the device must not pass for one that works.
func TestTapDriverIsReadyOnceItAnswers(t *testing.T) {
	r := newRig(t, rigOptions{Network: config.Network{Driver: config.DriverPasta}, prepare: func(r *rig) {
		offerTun(r)
		r.check(r.user.WriteFile("bin/pasta", "#!/bin/sh\nuntil [ -e proceed ]; do sleep 0.05; done\nexec /usr/bin/pasta \"$@\"\n", 0o755))
	}})
	r.awaitLog("pasta passes no packets")
	if strings.Contains(r.log.String(), "pasta works") {
		t.Fatal("it was ready before it ran")
	}
	r.check(r.user.WriteFile("proceed", "", 0o644))
	r.awaitLog("pasta works")
}
