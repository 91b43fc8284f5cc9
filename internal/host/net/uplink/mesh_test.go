package uplink

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/host/net/mesh"
	"kelp/internal/host/net/sock"
	"kelp/internal/node/net/roster"
	"kelp/test/testhost"
)

const meshPort, echoPort, whoamiPort = 51820, 7, 8

// meshNode is a rig with a mesh, whose pods serve echoPort and whoamiPort.
type meshNode struct {
	*rig
	member.Member
	mesh       member.Mesh
	pod4, pod6 netip.Addr
}

func planMeshNode(host *testhost.Host, index int, address netip.Addr) *meshNode {
	n := &meshNode{rig: &rig{host: host}, mesh: member.Mesh{PrivateKey: member.NewKey(), Endpoint: at(address, meshPort), Peers: "peers.json", Follow: index > 0}}
	n.Member = member.Member{Name: host.Name, Index: index, MeshKey: n.mesh.PrivateKey.Public(), Endpoint: n.mesh.Endpoint}
	if index == 0 {
		n.API = at(address, apiPort)
	}
	n.pod4, n.pod6 = testAddresses.IPv4.PodSlice(index).Addr().Next().Next(), testAddresses.IPv6.PodSlice(index).Addr().Next().Next()
	return n
}

// start starts the node with a file of known members.
func (n *meshNode) start(t *testing.T, known ...member.Member) {
	n.rig = startKeeperOn(t, n.host, nil, rigOptions{Self: n.Member, Mesh: &n.mesh, prepare: func(r *rig) {
		r.check(member.Peers(r.user.Path("peers.json")).Save(known))
		for _, name := range []string{"peers.json", ".spare-peers.json"} {
			r.check(os.Chown(r.user.Path(name), int(r.user.UID), int(r.user.GID)))
		}
	}})
	n.enterNode(n.pod4, n.pod6)
	n.serve(n.node, echoPort, echo)
	n.serve(n.node, whoamiPort, whoami)
	n.serveUDP(n.node, at(n.pod4, echoPort), echoUDP)
	n.serveUDP(n.node, at(n.pod6, echoPort), echoUDP)
}

func startMesh(t *testing.T) (a, b *meshNode) {
	hosts := startHosts(t, "a", "b")
	a, b = planMeshNode(hosts[0], 0, hosts[0].IPv4), planMeshNode(hosts[1], 1, hosts[1].IPv4)
	a.start(t, a.Member, b.Member)
	b.start(t, a.Member)
	return a, b
}

// tell plays the node's controller.
func (n *meshNode) tell(members ...member.Member) netip.AddrPort {
	return must(roster.Exchange(n.Context(), n.sockets+nodefs.MeshSocketName, members))(n.T)
}

func (n *meshNode) awaitPeer(what string, done func(mesh.Peer) bool) {
	n.Helper()
	n.eventually(what, func() bool {
		peers := n.status().Peers
		return len(peers) == 1 && done(peers[0])
	})
}

// echoes checks that size bytes come back intact from a pod.
func (n *meshNode) echoes(network string, pod netip.Addr, size int) {
	n.Helper()
	n.echoesOn(must(n.dial(n.node, network, anyone, at(pod, echoPort)))(n.T), size)
}

func (n *meshNode) echoesOn(conn net.Conn, size int) {
	n.Helper()
	sent, got := make([]byte, size), make([]byte, size)
	must(rand.Read(sent))(n.T)
	go func() { _, _ = conn.Write(sent) }()
	if _, err := io.ReadFull(conn, got); err != nil || !bytes.Equal(got, sent) {
		n.Fatalf("%d bytes over %s to %s did not come back: %v", size, conn.RemoteAddr().Network(), conn.RemoteAddr(), err)
	}
}

// ignores checks that a datagram from an address of other's does not arrive.
func (n *meshNode) ignores(other *meshNode, from netip.Addr) {
	n.Helper()
	n.wantError("listening for "+from.String(), n.listenFor(other, from, 300*time.Millisecond), os.ErrDeadlineExceeded)
}

// listenFor has other send a datagram from an address, and waits for it.
func (n *meshNode) listenFor(other *meshNode, from netip.Addr, wait time.Duration) error {
	n.Helper()
	var heard *net.UDPConn
	n.check(n.node.Do(func() (err error) {
		heard, err = net.ListenUDP("udp", &net.UDPAddr{Port: 9})
		return err
	}))
	defer heard.Close()
	must(io.WriteString(must(other.dial(other.node, "udp", from, at(n.pod4, 9)))(n.T), "hello"))(n.T)
	n.check(heard.SetDeadline(time.Now().Add(wait)))
	_, err := heard.Read(make([]byte, 10))
	return err
}

func TestMeshCarriesTraffic(t *testing.T) {
	a, b := startMesh(t)
	for _, f := range testAddresses.Families() {
		b.hears(f.Node(1))(b.dial(b.node, "tcp", anyone, at(f.Node(0), whoamiPort)))
	}
	a.hears(a.pod4)(a.dial(a.node, "tcp", a.pod4, at(b.pod4, whoamiPort)))
	a.hears(a.pod6)(a.dial(a.node, "tcp", a.pod6, at(b.pod6, whoamiPort)))
	a.awaitPeer("the path is measured", func(p mesh.Peer) bool {
		return p.Name == "b" && p.Endpoint == b.Endpoint && p.MTU == 1500 && !p.LastHandshake.IsZero()
	})
	for _, pod := range []netip.Addr{b.pod4, b.pod6} {
		a.echoes("tcp", pod, 16<<20)
		for _, size := range []int{1, 1411, 1412, 1413, 9000, 65507} {
			a.echoes("udp", pod, size)
		}
	}
	// A run of datagrams that was sent as one, as QUIC does, arrives apart.
	run := must(a.dial(a.node, "udp", anyone, at(b.pod4, echoPort)))(t).(*net.UDPConn)
	_, _, err := run.WriteMsgUDP(make([]byte, 3000), sock.AppendSegment(make([]byte, 0, 64), 1000), nil)
	a.check(err)
	for range 3 {
		if n := must(run.Read(make([]byte, 3000)))(t); n != 1000 {
			t.Errorf("a datagram of the run has %d bytes", n)
		}
	}
	third := testAddresses.IPv4.Node(2)
	b.check(b.node.Do(func() error { return hold(third) }))
	a.check(a.listenFor(b, b.pod4, patience))
	a.ignores(b, third)
	// The reserved addresses still mean this node's own.
	a.fails(syscall.ECONNREFUSED)(a.dial(a.node, "tcp", a.pod4, at(testAddresses.IPv4.Host(), echoPort)))

	// Any client reaches the API at the address for joining.
	a.serve(a.node, nodefs.APIPort, whoami)
	a.hears(b.host.IPv4)(a.dial(b.host, "tcp", anyone, a.API))

	a.check(b.host.SetLoss(2))
	a.echoes("tcp", b.pod4, 1<<20)
}

func TestMeshOverIPv6AndLoopback(t *testing.T) {
	hosts := startHosts(t, "a", "b")
	a, b := planMeshNode(hosts[0], 0, hosts[0].IPv6), planMeshNode(hosts[1], 1, hosts[1].IPv6)
	a.start(t, b.Member)
	b.start(t, a.Member)
	a.echoes("tcp", b.pod4, 4<<20)

	alone := planMeshNode(must(a.network.AddHost("c"))(t), 2, loopback4)
	alone.start(t)
	must(alone.host.ListenPacket("udp", at(alone.host.IPv4, meshPort).String()))(t).Close()

	late := planMeshNode(alone.host, 3, loopback4)
	if r := startKeeperOn(t, late.host, nil, rigOptions{Self: late.Member, Mesh: &late.mesh}); !strings.Contains(r.Failure, "UDP port 51820: another program has that port") {
		t.Errorf("with its port taken, the start said %q", r.Failure)
	}
}

func TestMeshFollowsMembership(t *testing.T) {
	hosts := startHosts(t, "a", "b")
	a, b := planMeshNode(hosts[0], 0, hosts[0].IPv4), planMeshNode(hosts[1], 1, hosts[1].IPv4)
	// b is behind a NAT, which changes its port and lets only answers in.
	actual := at(b.Endpoint.Addr(), 40000)
	must(b.host.Root().Run(t.Context(), "nft", fmt.Sprintf(`table ip nat {
		chain leave { type nat hook postrouting priority srcnat; udp sport %d snat to %s; }
		chain arrive { type filter hook input priority filter; udp dport %[1]d ct state new drop; }; }`, meshPort, actual)))(t)
	a.start(t)
	b.start(t, a.Member)
	if peers := b.status().Peers; len(peers) != 1 || !peers[0].LastHandshake.IsZero() {
		t.Fatalf("before it is a member, b has the peers %v", peers)
	}
	a.tell(a.Member, b.Member)
	b.echoes("tcp", a.pod4, 100)
	file := member.Peers(a.user.Path("peers.json"))
	a.eventually("the file has where b was heard", func() bool {
		members := must(file.Load())(t)
		return len(members) == 2 && members[1].Endpoint == actual
	})

	// The file is enough after a restart.
	open := must(a.dial(a.node, "tcp", anyone, at(b.pod4, echoPort)))(t)
	a.signal(mesh.Entry, syscall.SIGKILL)
	a.hears("hello\n")(open, nil)

	a.check(a.listenFor(b, b.pod4, patience))
	a.tell(a.Member)
	if peers := a.status().Peers; len(peers) != 0 {
		t.Errorf("a still has the peers %v", peers)
	}
	a.ignores(b, b.pod4)
	a.eventually("the file has lost b", func() bool { return len(must(file.Load())(t)) == 1 })
}

func TestMeshFollowsAddress(t *testing.T) {
	a, b := startMesh(t)
	open := must(a.dial(a.node, "tcp", anyone, at(b.pod4, echoPort)))(t)
	a.hears("hello\n")(open, nil)
	b.root("ip -4 address flush dev eth0; ip address add 192.0.2.200/24 dev eth0")
	a.hears("hello\n")(open, nil)
	b.eventually("b knows its new address", func() bool { return b.tell(a.Member, b.Member) == at(ip("192.0.2.200"), meshPort) })
}

func TestMeshFollowsMTU(t *testing.T) {
	a, b := startMesh(t)
	a.awaitPeer("the path is measured", func(p mesh.Peer) bool { return p.MTU == 1500 })
	old := must(a.dial(a.node, "tcp", anyone, at(b.pod4, echoPort)))(t)
	// b's route says so, but a's datagrams, which leave one by one, are lost in silence.
	a.root("ip link set eth0 gso_max_segs 1")
	b.root("ip link set eth0 mtu 1100")
	large := must(a.dial(a.node, "udp", anyone, at(b.pod4, echoPort)))(t)
	a.awaitPeer("a has found the MTU", func(p mesh.Peer) bool {
		must(large.Write(make([]byte, 2000)))(t)
		return p.MTU == 1000
	})
	b.awaitPeer("b has the MTU of its link", func(p mesh.Peer) bool { return p.MTU <= 1100 })
	a.echoesOn(old, 1<<20)
	a.echoes("udp", b.pod6, 9000)
}
