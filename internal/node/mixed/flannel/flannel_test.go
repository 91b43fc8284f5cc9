package flannel

import (
	"fmt"
	"net"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kelp/internal/contract/mixed"
	"kelp/internal/contract/mixed/mixedapi"
	"kelp/internal/node/net/cni/cnitest"
)

func TestMain(m *testing.M) { cnitest.Main(m) }

func peer(n byte) mixedapi.Peer {
	return mixedapi.Peer{
		Slice: netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 8, n, 0}), 24), Host: netip.AddrFrom4([4]byte{192, 0, 2, n}),
		MAC: [6]byte{2, 0, 0, 0, 0, n}, VNI: 1,
	}
}

func nodeOf(p mixedapi.Peer) *corev1.Node {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Annotations: p.Annotations()}, Spec: corev1.NodeSpec{PodCIDRs: []string{p.Slice.String()}}}
}

func TestOnlySoundNodesArePeers(t *testing.T) {
	self, pods := peer(1), netip.MustParsePrefix("10.8.0.0/16")
	nodes := []*corev1.Node{nodeOf(self), nodeOf(peer(2)), {}}
	for _, spoil := range []func(*mixedapi.Peer){
		func(p *mixedapi.Peer) { p.Slice = netip.MustParsePrefix("10.9.0.0/24") },
		func(p *mixedapi.Peer) { p.Slice = netip.MustParsePrefix("0.0.0.0/0") },
		func(p *mixedapi.Peer) { p.Slice = netip.MustParsePrefix("10.8.1.128/25") },
		func(p *mixedapi.Peer) { p.Host = self.Host },
		func(p *mixedapi.Peer) { p.Host = netip.MustParseAddr("127.0.0.1") },
		func(p *mixedapi.Peer) { p.MAC = self.MAC },
		func(p *mixedapi.Peer) { p.MAC = [6]byte{} },
		func(p *mixedapi.Peer) { p.MAC[0] = 1 },
	} {
		p := peer(3)
		spoil(&p)
		nodes = append(nodes, nodeOf(p))
	}
	if got := peersOf(self, pods, nodes); !slices.Equal(got, []mixedapi.Peer{peer(2)}) {
		t.Errorf("got %v", got)
	}
}

func TestTheKernelFollowsThePeers(t *testing.T) {
	moved, replaced := peer(2), peer(3)
	moved.Host, replaced.MAC[4] = peer(9).Host, 1
	for _, round := range []struct {
		self  mixedapi.Peer
		peers []mixedapi.Peer
	}{
		{peer(1), []mixedapi.Peer{peer(2), peer(3), peer(4)}},
		{peer(1), []mixedapi.Peer{moved, replaced}},
		{peer(5), []mixedapi.Peer{peer(1)}},
		{peer(5), nil},
	} {
		if err := addDevice(&mixed.Node{Cluster: mixed.Cluster{VNI: 1, VXLANPort: mixedapi.FlannelPort, MTU: 1500}}); err != nil {
			t.Fatal(err)
		}
		if err := setPeers(round.self, round.peers); err != nil {
			t.Fatal(err)
		}
		want := []string{fmt.Sprintf("%s/32", round.self.Slice.Addr())}
		for _, p := range round.peers {
			mac := fmt.Sprintf("02:00:00:00:%02x:%02x", p.MAC[4], p.MAC[5])
			want = append(want,
				fmt.Sprintf("%s via %s onlink", p.Slice, p.Slice.Addr()),
				fmt.Sprintf("%s lladdr %s PERMANENT", p.Slice.Addr(), mac),
				fmt.Sprintf("%s dst %s self permanent", mac, p.Host))
		}
		out, err := exec.Command("sh", "-ec", `ip -4 -brief address show dev $0 | tr -s ' ' | cut -d ' ' -f 3-
			ip -4 route show dev $0; ip -4 neighbour show dev $0; bridge fdb show dev $0`, deviceName).CombinedOutput()
		var got []string
		for line := range strings.Lines(string(out)) {
			got = append(got, strings.TrimSpace(line))
		}
		slices.Sort(got)
		if slices.Sort(want); err != nil || !slices.Equal(got, want) {
			t.Fatalf("got %q, %v\nwant %q", got, err, want)
		}
	}
}

func TestVXLANLeadsOnlyFromOtherPodsToThisNodesPods(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	self, node := peer(1), cnitest.Node.Addrs[0]
	f := &mixed.Node{Address: self.Host, Cluster: mixed.Cluster{Pods: netip.MustParsePrefix("10.8.0.0/16"), VNI: 1, VXLANPort: mixedapi.FlannelPort, MTU: 1500}}
	must(addDevice(f))
	must(setPeers(self, []mixedapi.Peer{peer(2)}))
	must(guard(t.Context(), f, self.Slice))
	must(cnitest.Outside.IP(
		fmt.Sprintf("link add vx up type vxlan id 1 dstport %d remote %s", mixedapi.FlannelPort, node),
		"address add 10.8.2.5 dev vx", "address add 10.8.1.5 dev vx", "address add 198.51.100.1 dev vx",
		"neighbour add 10.8.1.0 lladdr 02:00:00:00:00:01 dev vx",
		"route add 10.8.1.0 dev vx",
		fmt.Sprintf("route add %s via 10.8.1.0", cnitest.Plan.Addresses.IPv4.DNS()),
	))
	server, err := net.ListenPacket("udp4", ":7000")
	must(err)
	defer server.Close()

	// Only the last is allowed, so it must be the first to arrive.
	for _, way := range [][2]string{
		{"10.8.2.5", cnitest.Plan.Addresses.IPv4.DNS().String()}, {"198.51.100.1", "10.8.1.0"}, {"10.8.1.5", "10.8.1.0"}, {"10.8.2.5", "10.8.1.0"},
	} {
		conn, err := cnitest.Outside.Dial(&net.Dialer{LocalAddr: &net.UDPAddr{IP: net.ParseIP(way[0])}}, "udp", netip.MustParseAddr(way[1]), 7000)
		must(err)
		_, err = fmt.Fprint(conn, way)
		must(err)
		conn.Close()
	}
	must(server.SetDeadline(time.Now().Add(cnitest.Patience)))
	first := make([]byte, 100)
	n, _, err := server.ReadFrom(first)
	if must(err); string(first[:n]) != "[10.8.2.5 10.8.1.0]" {
		t.Errorf("%s got through", first[:n])
	}
}
