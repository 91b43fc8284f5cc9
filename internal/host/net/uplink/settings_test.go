package uplink

import (
	"io"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"kelp/internal/contract/config"
	"kelp/internal/contract/plan"
	"kelp/internal/contract/ports"
	"kelp/internal/host/net/agent"
)

// step returns what the agent has against the settings.
func (r *rig) step(step plan.Step, n config.Network) (failure string) {
	r.Helper()
	r.changes++
	var ack plan.Ack
	r.check(r.ask.Encode(plan.Change{Step: step, Settings: plan.Settings{Revision: 1 + r.changes, Config: config.Config{Network: n}}}))
	if r.check(r.answers.Decode(&ack)); ack.Revision != 1+r.changes {
		r.Fatalf("got %+v for revision %d", ack, 1+r.changes)
	}
	return ack.Failure
}

func (r *rig) change(n config.Network) {
	r.Helper()
	if failure := r.step(plan.Check, n) + r.step(plan.Apply, n); failure != "" {
		r.Fatal(failure)
	}
}

// echoing returns a connection that has been answered.
func (r *rig) echoing(conn net.Conn, err error) net.Conn {
	r.Helper()
	if r.hears("hello\n")(conn, err); r.Failed() {
		r.FailNow()
	}
	return conn
}

func TestChangeOfWhatPodsMayReach(t *testing.T) {
	t.Parallel()
	for _, driver := range []config.Driver{config.DriverBuiltin, config.DriverSlirp4netns} {
		t.Run(string(driver), func(t *testing.T) {
			r := newRig(t, rigOptions{Network: config.Network{Driver: driver}, prepare: offerTun})
			host, peer4, peer6 := testAddresses.IPv4.Host(), at(r.peer.IPv4, 7), at(r.peer.IPv6, 7)
			r.serve(r.peer, 7, echo)
			r.serveUDP(r.peer, peer4, echoUDP)
			r.serve(r.host, 7001, echo)
			r.serve(r.host, 7002, echo)
			r.serveUDP(r.host, at(loopback4, 7001), echoUDP)
			r.fails(syscall.ECONNREFUSED)(r.fromPod("tcp", at(host, 7001)))

			r.change(config.Network{HostLoopbackPorts: []uint16{7001, 7002}})
			var ending, lasting []net.Conn
			for _, to := range []netip.AddrPort{peer4, at(host, 7001), at(r.host.IPv4, 7001)} {
				ending = append(ending, r.echoing(r.fromPod("tcp", to)))
			}
			for _, to := range []netip.AddrPort{peer6, at(host, 7002), at(r.host.IPv4, 7002)} {
				lasting = append(lasting, r.echoing(r.fromPod("tcp", to)))
			}
			datagrams := r.echoing(r.fromPod("udp", at(host, 7001)))
			r.echoing(r.fromPod("udp", peer4))
			// This one carries enough to move to another loop.
			r.serve(r.peer, 19, func(conn *net.TCPConn) { _, _ = io.Copy(conn, noise(1, 10<<20)); echo(conn) })
			heavy := must(r.fromPod("tcp", at(r.peer.IPv4, 19)))(t)
			must(io.CopyN(io.Discard, heavy, 10<<20))(t)
			ending = append(ending, r.echoing(heavy, nil))

			tight := config.Network{HostLoopbackPorts: []uint16{7002}, DenyEgress: []netip.Prefix{netip.PrefixFrom(r.peer.IPv4, 32)}}
			r.change(tight)
			for _, conn := range ending {
				r.fails(syscall.ECONNRESET, syscall.EPIPE)(conn, nil)
			}
			for _, conn := range lasting {
				r.echoing(conn, nil)
			}
			r.fails(syscall.ECONNREFUSED)(datagrams, nil)

			r.signal(agent.Entry, syscall.SIGKILL)
			r.awaitAgent()
			r.fails(syscall.EHOSTUNREACH)(r.fromPod("tcp", peer4))
			r.echoing(r.fromPod("tcp", at(host, 7002)))
			r.change(config.Network{})
			r.echoing(r.fromPod("tcp", peer4))
		})
	}
}

func TestChangeOfWhatIsPublished(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.serve(r.node, 7, echo)
	target := []netip.AddrPort{at(pod4, 7)}
	r.publish(ports.Listener{Protocol: ports.TCP, Port: 7001, Targets: target}, ports.Listener{Protocol: ports.TCP, Port: 7002, Targets: target})
	own := r.echoing(r.dial(r.user, "tcp", anyone, at(loopback4, 7001)))

	r.serve(r.host, 7003, echo)
	for want, n := range map[string]config.Network{
		"network.portMappings[0]: 127.0.0.1:7003 is taken by another": {PortMappings: []config.PortMapping{{Port: 7001, HostPort: 7003}}},
		"network.portMappings[0]: the host allows this user ports":    {PortMappings: []config.PortMapping{{Port: 9, HostPort: 80}}},
		"network.publishAddress: the host has no address":             {PublishAddress: r.peer.IPv4},
	} {
		if got := r.step(plan.Check, n); !strings.HasPrefix(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	// Only the attempt shows that the cluster's own port does not move away.
	clash := config.Network{PortMappings: []config.PortMapping{{Port: 7001, HostPort: 7002}}}
	if got := r.step(plan.Check, clash) + r.step(plan.Apply, clash); !strings.HasPrefix(got, "network.portMappings[0]: 127.0.0.1:7002 is taken by") {
		t.Errorf("got %q for two listeners on one port", got)
	}
	r.echoing(own, nil)
	r.echoing(r.dial(r.user, "tcp", anyone, at(loopback4, 7001)))

	r.change(config.Network{PublishAddress: netip.IPv4Unspecified()})
	remote, neighbour := r.echoing(r.dial(r.peer, "tcp", anyone, at(r.host.IPv4, 7001))), r.echoing(r.dial(r.host, "tcp", anyone, at(loopback4, 7001)))
	ownLater, moved := r.echoing(r.dial(r.user, "tcp", anyone, at(loopback4, 7001))), r.echoing(r.dial(r.user, "tcp", anyone, at(loopback4, 7002)))

	r.change(config.Network{PortMappings: []config.PortMapping{{Port: 7002, HostPort: 7004}}})
	for _, conn := range []net.Conn{remote, neighbour, moved} {
		r.fails(syscall.ECONNRESET, syscall.EPIPE)(conn, nil)
	}
	r.echoing(own, nil)
	r.echoing(ownLater, nil)
	r.echoing(r.dial(r.user, "tcp", anyone, at(loopback4, 7004)))
}

func TestChangeOfAShiftedPort(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.serve(r.node, 7, echo)
	r.publish(ports.Listener{Protocol: ports.TCP, Port: 80, Targets: []netip.AddrPort{at(pod4, 7)}})
	r.change(config.Network{PortMappings: []config.PortMapping{{Port: 80, HostPort: 7080}}})
	r.echoing(r.dial(r.user, "tcp", anyone, at(loopback4, 7080)))
	r.change(config.Network{})
	shifted := r.echoing(r.dial(r.user, "tcp", anyone, at(loopback4, 8080)))

	r.change(config.Network{PortMappings: []config.PortMapping{{Port: 80, HostPort: 80}}})
	r.fails(syscall.ECONNRESET, syscall.EPIPE)(shifted, nil)
	if got := r.status().Ports[0]; got.Reason != ports.PortPrivileged {
		t.Errorf("got %+v for a port that is mapped to itself", got)
	}
}
