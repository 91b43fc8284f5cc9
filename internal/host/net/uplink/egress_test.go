package uplink

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"

	"kelp/internal/contract/config"
	"kelp/internal/host/net/agent"
	"kelp/internal/host/net/refusal"
	"kelp/internal/host/net/relay"
	"kelp/test/testhost"
)

func (r *rig) peerAddresses() []netip.Addr { return []netip.Addr{r.peer.IPv4, r.peer.IPv6} }

func noise(seed byte, size int64) io.Reader {
	return io.LimitReader(rand.NewChaCha8([32]byte{seed}), size)
}

func digest(r io.Reader) (string, error) {
	h := sha256.New()
	n, err := io.Copy(h, r)
	return fmt.Sprintf("%d bytes, %x", n, h.Sum(nil)), err
}

// bounce sends noise to an echo server, half-closes, and checks what comes back.
func bounce(conn net.Conn, seed byte, size int64) error {
	go func() {
		_, _ = io.Copy(conn, noise(seed, size))
		_ = conn.(*net.TCPConn).CloseWrite()
	}()
	want, _ := digest(noise(seed, size))
	if got, err := digest(conn); err != nil || got != want {
		return fmt.Errorf("got %s and the error %v, want %s", got, err, want)
	}
	return nil
}

func TestTCPArrivesIntact(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.serve(r.peer, 7, echo)
	for _, peer := range r.peerAddresses() {
		for i, size := range []int64{0, 1, 32 << 10, 32<<10 + 1, 24 << 20} {
			r.check(bounce(must(r.fromPod("tcp", at(peer, 7)))(t), byte(i), size))
		}
	}
	r.awaitFlows(0)
}

func TestTCPSurvivesLossAndPartition(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.serve(r.peer, 7, echo)
	r.check(r.peer.SetLoss(3))
	r.check(r.host.SetLoss(3))
	var streams sync.WaitGroup
	start := func(seed byte, peer netip.Addr) {
		streams.Go(func() {
			conn, err := r.fromPod("tcp", at(peer, 7))
			if err == nil {
				err = bounce(conn, seed, 2<<20)
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
	idle := must(r.fromPod("tcp", at(r.peer.IPv4, 7)))(t)
	start(1, r.peer.IPv4)
	start(2, r.peer.IPv6)
	r.check(testhost.Partition(r.host, r.peer))
	start(3, r.peer.IPv4)
	streams.Go(func() {
		if err := bounce(idle, 4, 2<<20); err != nil {
			t.Error(err)
		}
	})
	// Long enough for each side to retransmit, the SYN included.
	time.Sleep(1500 * time.Millisecond)
	r.check(testhost.Heal(r.host, r.peer))
	streams.Wait()
}

func TestStalledReadersHoldUpNobody(t *testing.T) {
	r := newRig(t, rigOptions{})
	const size = 12 << 20
	r.serve(r.peer, 19, func(conn *net.TCPConn) { _, _ = io.Copy(conn, noise(9, size)) })
	r.serve(r.peer, 7, echo)
	var stalled []net.Conn
	for range relay.MaxPipes + 2 {
		conn := must(r.fromPod("tcp", at(r.peer.IPv4, 19)))(t)
		must(io.CopyN(io.Discard, conn, 1<<20))(t)
		stalled = append(stalled, conn)
	}
	r.check(bounce(must(r.fromPod("tcp", at(r.peer.IPv4, 7)))(t), 1, size))

	rest := noise(9, size)
	must(io.CopyN(io.Discard, rest, 1<<20))(t)
	want := must(digest(rest))(t)
	for _, conn := range []net.Conn{stalled[0], stalled[len(stalled)-1]} {
		if got := must(digest(conn))(t); got != want {
			t.Errorf("a stalled stream went on with %s, want %s", got, want)
		}
	}
}

func TestFailuresCarryOver(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.root("ip route add unreachable 198.51.100.0/24; ip -6 route del default")
	for _, network := range []string{"tcp", "udp"} {
		for _, peer := range r.peerAddresses() {
			r.fails(syscall.ECONNREFUSED)(r.fromPod(network, at(peer, 9)))
		}
		r.fails(syscall.ENETUNREACH, syscall.EHOSTUNREACH)(r.fromPodWithErrors(network, at(ip("198.51.100.1"), 9)))
		r.fails(syscall.ENETUNREACH)(r.fromPodWithErrors(network, at(ip("2001:db8:1::1"), 9)))
	}
}

// fromPodWithErrors also hears the ICMP errors that UDP takes for passing.
func (r *rig) fromPodWithErrors(network string, to netip.AddrPort) (net.Conn, error) {
	conn, err := r.fromPod(network, to)
	if err != nil {
		return nil, err
	}
	level, name := syscall.SOL_IP, syscall.IP_RECVERR
	if to.Addr().Is6() {
		level, name = syscall.SOL_IPV6, syscall.IPV6_RECVERR
	}
	r.check(must(conn.(syscall.Conn).SyscallConn())(r).Control(func(fd uintptr) { err = syscall.SetsockoptInt(int(fd), level, name, 1) }))
	return conn, err
}

func TestResetsCarryOver(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.serve(r.peer, 1, func(conn *net.TCPConn) {
		_, _ = conn.Read(make([]byte, 64))
		_, _ = io.WriteString(conn, "last words")
		_ = conn.SetLinger(0)
	})
	conn := must(r.fromPod("tcp", at(r.peer.IPv4, 1)))(t)
	r.hears("last words")(conn, nil)
	_, err := conn.Read(make([]byte, 1))
	r.wantError("read after the server's reset", err, syscall.ECONNRESET)

	ended := make(chan error)
	r.serve(r.peer, 2, func(conn *net.TCPConn) {
		_, _ = io.WriteString(conn, "ready")
		_, err := io.ReadAll(conn)
		ended <- err
	})
	conn = must(r.fromPod("tcp", at(r.peer.IPv4, 2)))(t)
	r.hears("ready")(conn, nil)
	r.check(conn.(*net.TCPConn).SetLinger(0))
	conn.Close()
	r.wantError("read after the pod's reset", <-ended, syscall.ECONNRESET)
	r.awaitFlows(0)
}

func TestServerMayCloseItsHalfFirst(t *testing.T) {
	r := newRig(t, rigOptions{})
	received := make(chan string)
	r.serve(r.peer, 1, func(conn *net.TCPConn) {
		_ = conn.CloseWrite()
		got, _ := digest(conn)
		received <- got
	})
	conn := must(r.fromPod("tcp", at(r.peer.IPv4, 1)))(t)
	must(io.ReadAll(conn))(t)
	must(io.Copy(conn, noise(1, 10<<20)))(t)
	conn.Close()
	if got, want := <-received, must(digest(noise(1, 10<<20)))(t); got != want {
		t.Errorf("the server got %s, want %s", got, want)
	}
}

func TestUrgentByteDoesNotEndTheStream(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.serve(r.peer, 1, func(conn *net.TCPConn) {
		raw, _ := conn.SyscallConn()
		_, _ = conn.Write(make([]byte, 1<<20))
		_ = raw.Write(func(fd uintptr) bool { return syscall.Sendto(int(fd), []byte{1}, syscall.MSG_OOB, nil) == nil })
		_, _ = conn.Write(make([]byte, 1<<20))
	})
	if got := must(io.ReadAll(must(r.fromPod("tcp", at(r.peer.IPv4, 1)))(t)))(t); !bytes.Equal(got, make([]byte, 2<<20)) {
		t.Errorf("got %d bytes, want the 2 MiB around the urgent one", len(got))
	}
}

func TestAgentRestart(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.serve(r.peer, 7, echo)
	conn := must(r.fromPod("tcp", at(r.peer.IPv4, 7)))(t)
	r.hears("hello\n")(conn, nil)
	r.signal(agent.Entry, syscall.SIGKILL)
	_, err := conn.Read(make([]byte, 1))
	r.wantError("read from a stream that the agent took with it", err, syscall.ECONNRESET)
	// A connection that is opened in the gap waits for the next agent.
	r.reaches("tcp", at(r.peer.IPv4, 7))
}

func TestUDPKeepsSizesAndOrder(t *testing.T) {
	r := newRig(t, rigOptions{})
	for _, peer := range r.peerAddresses() {
		r.serveUDP(r.peer, at(peer, 7), echoUDP)
		conn := must(r.fromPod("udp", at(peer, 7)))(t)
		// Bursts of equal datagrams travel as one packet where the path allows.
		for _, sizes := range [][]int{{0, 0, 1}, {65507}, {100, 100, 100, 99, 100}, {1472, 1472, 1472}, {1473, 1473, 9000}} {
			var sent [][]byte
			for i, size := range sizes {
				sent = append(sent, must(io.ReadAll(noise(byte(i), int64(size))))(t))
				must(conn.Write(sent[i]))(t)
			}
			for i, buffer := 0, make([]byte, 1<<16); i < len(sent); i++ {
				if n := must(conn.Read(buffer))(t); !bytes.Equal(buffer[:n], sent[i]) {
					t.Fatalf("%s: datagram %d of %v came back changed, with %d bytes", peer, i, sizes, n)
				}
			}
		}
	}
}

func TestHostAddressChanges(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.serve(r.peer, 1, whoami)
	r.serveUDP(r.peer, at(r.peer.IPv4, 1), whoamiUDP)
	flow := must(r.fromPod("udp", at(r.peer.IPv4, 1)))(t)
	r.hears(r.host.IPv4)(flow, nil)
	r.root("ip -4 addr flush dev eth0; ip addr add 192.0.2.200/24 dev eth0")
	r.hears("192.0.2.200")(r.fromPod("tcp", at(r.peer.IPv4, 1)))
	r.eventually("the open UDP flow follows", func() bool {
		r.check(flow.SetDeadline(time.Now().Add(200 * time.Millisecond)))
		got, _ := ask(flow, nil)
		return got == "192.0.2.200"
	})
}

// checkReach needs reachSettings. Each denied address is one that a test host
// holds and serves.
func (r *rig) checkReach() {
	denied, allowed := ip("169.254.77.1"), ip("169.254.77.2")
	r.root("ip addr add 169.254.77.1/32 dev lo; ip addr add 169.254.77.2/32 dev lo")
	r.serve(r.host, 5432, echo)
	r.serve(r.host, 5433, echo)
	r.serve(r.peer, 5432, echo)
	for _, a := range []netip.Addr{ip("127.0.0.1"), ip("::1"), denied} {
		r.serveUDP(r.host, at(a, 5432), echoUDP)
		r.serveUDP(r.host, at(a, 5433), echoUDP)
	}
	for _, network := range []string{"tcp", "udp"} {
		for _, f := range testAddresses.Families() {
			r.reaches(network, at(f.Host(), 5432))
			r.fails(syscall.ECONNREFUSED)(r.fromPod(network, at(f.Host(), 5433)))
			r.fails(syscall.ECONNREFUSED)(r.fromPod(network, at(f.Gateway(), 5432)))
		}
		r.fails(syscall.EHOSTUNREACH)(r.fromPod(network, at(denied, 5432)))
		r.fails(syscall.EACCES)(r.fromPod(network, at(r.peer.IPv6, 5432)))
	}
	r.reaches("tcp", at(allowed, 5432))
	if got := r.refusals(refusal.DeniedRange); got.Count != 4 || !strings.Contains(got.Last, "to network.allowEgress") {
		r.Errorf("after four flows to denied ranges: %+v", got)
	}
	r.awaitLog("add 5433 to network.hostLoopbackPorts")
}

var reachSettings = config.Network{
	HostLoopbackPorts: []uint16{5432},
	AllowEgress:       []netip.Prefix{prefix("169.254.77.2/32")},
	DenyEgress:        []netip.Prefix{testhost.Prefix6},
}

func TestReach(t *testing.T) { newRig(t, rigOptions{Network: reachSettings}).checkReach() }

// ping returns the type of the ICMP message that answers an echo request.
func (r *rig) ping(to netip.Addr, size int) icmp.Type {
	network, protocol, kind := "ip4:icmp", 1, icmp.Type(ipv4.ICMPTypeEcho)
	if to.Is6() {
		network, protocol, kind = "ip6:ipv6-icmp", 58, ipv6.ICMPTypeEchoRequest
	}
	var conn net.PacketConn
	r.check(r.node.Do(func() (err error) {
		conn, err = net.ListenPacket(network, "")
		return err
	}))
	defer conn.Close()
	r.check(conn.SetDeadline(time.Now().Add(patience)))
	sent := &icmp.Echo{ID: 4711, Seq: 3, Data: must(io.ReadAll(noise(1, int64(size))))(r)}
	must(conn.WriteTo(must((&icmp.Message{Type: kind, Body: sent}).Marshal(nil))(r), &net.IPAddr{IP: to.AsSlice()}))(r)
	for buffer := make([]byte, 1<<16); ; {
		n, from, err := conn.ReadFrom(buffer)
		r.check(err)
		switch m := must(icmp.ParseMessage(protocol, buffer[:n]))(r); got := m.Body.(type) {
		case *icmp.DstUnreach:
			return m.Type
		case *icmp.Echo:
			if from.String() != to.String() || got.ID != sent.ID || got.Seq != sent.Seq || !bytes.Equal(got.Data, sent.Data) {
				r.Errorf("ping %s: the reply from %s, with ID %d and number %d, differs from the request", to, from, got.ID, got.Seq)
			}
			return m.Type
		}
	}
}

func TestPing(t *testing.T) {
	r := newRig(t, rigOptions{})
	expect := func(to netip.Addr, size int, want icmp.Type) {
		if got := r.ping(to, size); got != want {
			t.Errorf("ping %s: got %v, want %v", to, got, want)
		}
	}
	r.check(r.host.Sysctl("net/ipv4/ping_group_range=1 0"))
	expect(r.peer.IPv4, 56, ipv4.ICMPTypeDestinationUnreachable)
	expect(testAddresses.IPv4.Gateway(), 56, ipv4.ICMPTypeEchoReply)
	expect(testAddresses.IPv6.Host(), 56, ipv6.ICMPTypeEchoReply)

	r.check(r.host.Sysctl(fmt.Sprintf("net/ipv4/ping_group_range=%d %[1]d", r.user.GID)))
	for _, size := range []int{0, 57, 20000} {
		expect(r.peer.IPv4, size, ipv4.ICMPTypeEchoReply)
		expect(r.peer.IPv6, size, ipv6.ICMPTypeEchoReply)
	}
	expect(ip("198.51.100.1"), 56, ipv4.ICMPTypeDestinationUnreachable)
}

// lookUp asks the gateway of each IP version, over UDP and TCP.
func (r *rig) lookUp(name string, want netip.Addr) {
	r.Helper()
	for _, f := range testAddresses.Families() {
		for _, network := range []string{"udp", "tcp"} {
			resolver := net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
				return r.fromPod(network, at(f.Gateway(), 53))
			}}
			if got, err := resolver.LookupNetIP(r.Context(), "ip4", name+"."); err != nil || got[0] != want {
				r.Errorf("%s over %s at %s: got %v, %v; want %s", name, network, f.Gateway(), got, err, want)
			}
		}
	}
}

func TestDNSFollowsTheHost(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.lookUp("peer.test", r.peer.IPv4)

	stub := must(r.host.ServeDNS("127.0.0.53:53"))(t)
	defer stub.Close()
	stub.Set("peer.test", ip("192.0.2.99"))
	// Nothing listens at the first.
	r.check(r.host.WriteFile("/etc/resolv.conf", "nameserver 127.0.0.54\r\nnameserver 127.0.0.53 # stub\r\n", 0o644))
	r.lookUp("peer.test", ip("192.0.2.99"))
}
