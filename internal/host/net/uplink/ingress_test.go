package uplink

import (
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/ports"
	"kelp/internal/host/net/agent"
	"kelp/internal/host/net/refusal"
	"kelp/test/testhost"
)

var (
	anyone    netip.Addr
	loopback4 = ip("127.0.0.1")
	loopback6 = ip("::1")
	// A refused client is reset, and may notice while it writes.
	reset = []error{syscall.ECONNRESET, syscall.EPIPE}
)

// whoamiListeners start servers in the pods, and ask for port to lead to them.
func (r *rig) whoamiListeners(port uint16) []ports.Listener {
	targets := []netip.AddrPort{at(pod4, port), at(pod6, port)}
	r.serve(r.node, port, whoami)
	r.serveUDP(r.node, targets[0], whoamiUDP)
	r.serveUDP(r.node, targets[1], whoamiUDP)
	return []ports.Listener{{Protocol: ports.TCP, Port: port, Targets: targets}, {Protocol: ports.UDP, Port: port, Targets: targets}}
}

// unheard checks that a datagram gets no answer, though one that witness sends
// after it does.
func (r *rig) unheard(conn, witness net.Conn) {
	r.Helper()
	must(io.WriteString(conn, "hello\n"))(r)
	must(ask(witness, nil))(r)
	r.check(conn.SetDeadline(time.Now().Add(100 * time.Millisecond)))
	_, err := conn.Read(make([]byte, 64))
	r.wantError("read an answer that should not come", err, os.ErrDeadlineExceeded)
}

// checkRealClients needs the publish address ::.
func (r *rig) checkRealClients() {
	results := r.publish(r.whoamiListeners(8080)...)
	if want := []netip.Addr{r.host.IPv4, r.host.IPv6}; !slices.Equal(results[0].Reachable, want) {
		r.Errorf("got %+v, want it reachable at %v", results[0], want)
	}
	for _, network := range []string{"tcp", "udp"} {
		r.hears(r.peer.IPv4)(r.dial(r.peer, network, anyone, at(r.host.IPv4, 8080)))
		r.hears(r.peer.IPv6)(r.dial(r.peer, network, anyone, at(r.host.IPv6, 8080)))
		r.hears(testAddresses.IPv4.Client())(r.dial(r.host, network, anyone, at(ip("127.0.0.9"), 8080)))
		r.hears(testAddresses.IPv6.Client())(r.dial(r.host, network, anyone, at(loopback6, 8080)))
	}
}

func TestPodsSeeRealClients(t *testing.T) {
	r := newRig(t, rigOptions{Network: config.Network{PublishAddress: netip.IPv6Unspecified()}})
	r.checkRealClients()
	r.serve(r.node, 7, echo)
	r.publish(ports.Listener{Protocol: ports.TCP, Port: 8007, Targets: []netip.AddrPort{at(pod4, 7)}})
	r.check(bounce(must(r.dial(r.peer, "tcp", anyone, at(r.host.IPv6, 8007)))(t), 1, 20<<20))
	r.fails(syscall.ECONNREFUSED)(r.dial(r.peer, "tcp", anyone, at(r.host.IPv4, 8080)))
}

func TestSourceRanges(t *testing.T) {
	r := newRig(t, rigOptions{Network: config.Network{PublishAddress: netip.IPv4Unspecified()}})
	listeners, address := r.whoamiListeners(8080), at(r.host.IPv4, 8080)
	r.publish(listeners...)
	open := must(r.dial(r.host, "udp", anyone, address))(t)
	r.hears(r.host.IPv4)(open, nil)

	listeners = slices.Clone(listeners)
	for i := range listeners {
		listeners[i].SourceRanges = []netip.Prefix{netip.PrefixFrom(r.peer.IPv4, 32)}
	}
	r.publish(listeners...)
	r.hears(r.peer.IPv4)(r.dial(r.peer, "tcp", anyone, address))
	r.fails(reset...)(r.dial(r.host, "tcp", anyone, address))
	r.unheard(open, must(r.dial(r.peer, "udp", anyone, address))(t))
	if got := r.refusals(refusal.SourceRange); got.Count != 2 {
		t.Errorf("after two refusals: %+v", got)
	}
}

func TestLoopbackIsTheOwners(t *testing.T) {
	r := newRig(t, rigOptions{})
	bob := must(r.host.AddUser("bob", testhost.UserOptions{}))(t)
	r.serve(r.node, nodefs.APIPort, whoami)
	r.publish(r.whoamiListeners(8080)...)
	client4, client6 := testAddresses.IPv4.Client(), testAddresses.IPv6.Client()
	for address, seen := range map[netip.AddrPort]netip.Addr{at(loopback4, apiPort): client4, at(loopback4, 8080): client4, at(loopback6, 8080): client6} {
		r.hears(seen)(r.dial(r.user, "tcp", anyone, address))
		r.fails(reset...)(r.dial(bob, "tcp", anyone, address))
		if address.Port() != apiPort {
			r.unheard(must(r.dial(bob, "udp", anyone, address))(t), must(r.dial(r.user, "udp", anyone, address))(t))
		}
	}
	r.fails(syscall.ECONNREFUSED)(r.dial(r.peer, "tcp", anyone, at(r.host.IPv4, 8080)))
	if r.refusals(refusal.OtherUser).Count != 4 || r.refusals(refusal.OtherUserAtAPI).Count != 1 {
		t.Errorf("bob was refused four times at a port, and once at the API; the agent has %+v", r.status().Refusals)
	}
	r.awaitLog("refused TCP from 127.0.0.1 to 127.0.0.1:8080: the client is another user's")
}

// The kernel shows UID 0, the owner's here, for what is left of a closed socket.
func TestClosedClientHasNoOwner(t *testing.T) {
	r := newRig(t, rigOptions{})
	bob := must(r.host.AddUser("bob", testhost.UserOptions{}))(t)
	heard := make(chan string, 2)
	r.serve(r.node, nodefs.APIPort, func(conn *net.TCPConn) {
		text, _ := io.ReadAll(conn)
		heard <- string(text)
	})
	pid := r.signal(agent.Entry, syscall.SIGSTOP)
	// Until one thread has taken the signal, the others run on.
	r.eventually("the agent has stopped", func() bool {
		return !slices.ContainsFunc(must(filepath.Glob(r.host.ProcDir(pid)+"/task/*/stat"))(t), func(thread string) bool {
			stat, _ := os.ReadFile(thread)
			return !strings.Contains(string(stat), ") T ")
		})
	})
	early := must(r.dial(bob, "tcp", anyone, at(loopback4, apiPort)))(t)
	must(io.WriteString(early, "bob"))(t)
	early.Close()
	r.eventually("the kernel has let go of the socket", func() bool {
		return strings.Contains(must(r.host.Root().Run(t.Context(), "ss", "-Htno", "state", "fin-wait-2"))(t), "timewait")
	})
	r.signal(agent.Entry, syscall.SIGCONT)

	own := must(r.dial(r.user, "tcp", anyone, at(loopback4, apiPort)))(t)
	must(io.WriteString(own, "ann"))(t)
	r.check(own.(*net.TCPConn).CloseWrite())
	must(io.ReadAll(own))(t)
	if got := <-heard; got != "ann" || len(heard) > 0 {
		t.Errorf("the API heard %q and %d more, want only the owner", got, len(heard))
	}
}

func TestPublishToAllUsersSparesTheAPI(t *testing.T) {
	r := newRig(t, rigOptions{Network: config.Network{PublishToAllUsers: true}})
	bob := must(r.host.AddUser("bob", testhost.UserOptions{}))(t)
	r.serve(r.node, nodefs.APIPort, whoami)
	r.publish(r.whoamiListeners(8080)...)
	r.hears(testAddresses.IPv4.Client())(r.dial(bob, "tcp", anyone, at(loopback4, 8080)))
	r.hears(testAddresses.IPv4.Client())(r.dial(bob, "udp", anyone, at(loopback4, 8080)))
	r.fails(reset...)(r.dial(bob, "tcp", anyone, at(loopback4, apiPort)))
}

func TestPortProblems(t *testing.T) {
	r := newRig(t, rigOptions{Network: config.Network{PortMappings: []config.PortMapping{{Port: 80, HostPort: 8080}, {Port: 443, HostPort: 443}}}})
	r.check(r.host.Sysctl("net/ipv4/ip_unprivileged_port_start=1024"))
	squatter := must(r.host.Listen("tcp", "127.0.0.1:9000"))(t)
	r.serve(r.node, 80, whoami)
	want := func(port uint16, hostIP netip.Addr) ports.Listener {
		return ports.Listener{Protocol: ports.TCP, Port: port, HostIP: hostIP, Targets: []netip.AddrPort{at(pod4, 80)}}
	}
	results := r.publish(want(80, anyone), want(443, anyone), want(9000, anyone), want(apiPort, anyone), want(9001, r.host.IPv4))
	for i, text := range []string{"", "ports from 1024 up; map it", "taken by another program", "taken by the cluster's API", "--publish-address"} {
		if got := results[i].Message(); !strings.Contains(got, text) || (text == "") != (got == "") {
			t.Errorf("port %d: got %q, want %q in it", results[i].Port, got, text)
		}
	}

	squatter.Close()
	r.check(r.host.Sysctl("net/ipv4/ip_unprivileged_port_start=0"))
	allOpen := func() bool {
		now := r.status().Ports
		return len(now) > 0 && now[1].Problem == "" && now[2].Problem == ""
	}
	r.eventually("the freed ports open", allOpen)
	r.signal(agent.Entry, syscall.SIGKILL)
	r.eventually("the next agent has the ports", allOpen)
	for _, port := range []uint16{8080, 443, 9000} {
		r.hears(testAddresses.IPv4.Client())(r.dial(r.user, "tcp", anyone, at(loopback4, port)))
	}
}

func TestTakenAPIPort(t *testing.T) {
	r := startKeeper(t, rigOptions{prepare: func(r *rig) { r.serve(r.host, apiPort, echo) }})
	r.eventually("the agent says why it ends", func() bool {
		return strings.Contains(r.log.String(), "127.0.0.1:16443: another program has that port")
	})
}

// A pod can fill the node's conntrack table, so the API must need no entry there.
func TestAPIIsNotTracked(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.check(r.node.Do(exec.Command("nft", "table ip t { chain c { type filter hook input priority 0; ct state invalid drop; }; }").Run))
	r.serve(r.node, nodefs.APIPort, echo)
	r.publish(r.whoamiListeners(8080)...)
	r.hears("hello\n")(r.dial(r.user, "tcp", anyone, at(loopback4, apiPort)))
	r.hears(testAddresses.IPv4.Client())(r.dial(r.user, "tcp", anyone, at(loopback4, 8080)))
	r.check(r.node.Do(func() error {
		flows, err := netlink.ConntrackTableList(netlink.ConntrackTable, syscall.AF_INET)
		if len(flows) != 1 || flows[0].Forward.DstPort != 8080 {
			t.Errorf("the node tracks %v, want only port 8080", flows)
		}
		return err
	}))
}

func TestFloodLeavesRoom(t *testing.T) {
	r := newRig(t, rigOptions{OpenFiles: 1024})
	r.serve(r.peer, 7, echo)
	r.serveUDP(r.peer, at(r.peer.IPv4, 7), echoUDP)
	r.serve(r.node, nodefs.APIPort, echo)
	limit, target := r.status().Flows.Limit, at(r.peer.IPv4, 7)

	// More flows than the limit, one after another: the oldest make room.
	for range 2 * limit {
		conn := must(r.dial(r.node, "udp", otherPod4, target))(t)
		r.hears("hello\n")(conn, nil)
		conn.Close()
	}
	opened := 0
	for ; opened <= limit; opened++ {
		if _, err := r.fromPod("tcp", target); err != nil {
			r.wantError("connect past the pod's share", err, syscall.ECONNREFUSED)
			break
		}
	}
	if u := r.status().Flows; opened == 0 || u.Open >= limit || u.Refused == 0 {
		t.Errorf("after %d connections the flows are %+v, want some refused and some left", opened, u)
	}
	r.hears("hello\n")(r.dial(r.node, "tcp", testAddresses.IPv4.Node(0), target))
	r.lookUp("peer.test", r.peer.IPv4)
	for range 16 {
		r.hears("hello\n")(r.dial(r.user, "tcp", anyone, at(loopback4, apiPort)))
	}
	if log := r.log.String(); strings.Contains(log, "agent ended") {
		t.Error("the agent died")
	}
}
