package cni_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"kelp/internal/contract/nodefs"
	"kelp/internal/node/net/cni"
	"kelp/internal/node/net/cni/cnitest"
)

func TestMain(m *testing.M) { cnitest.Main(m) }

var loopback = netip.MustParseAddr("127.0.0.1")

func gate(t *testing.T, admit func(cni.Attachment) error) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() {
		done <- cni.NodeState.ServeGate(ctx, func(_ context.Context, a cni.Attachment) error { return admit(a) })
	}()
	t.Cleanup(func() {
		cancel()
		if err := <-done; err != nil {
			t.Error(err)
		}
	})
}

func openGate(t *testing.T) { gate(t, func(cni.Attachment) error { return nil }) }

// expect checks, over TCP and UDP, who answers and which client it saw.
func expect(t *testing.T, from *cnitest.Host, to netip.Addr, port uint16, server string, client netip.Addr) {
	t.Helper()
	for _, network := range []string{"tcp", "udp"} {
		got, err := from.Ask(network, to, port, cnitest.Patience)
		if want := fmt.Sprint(server, " ", client); got != want {
			t.Errorf("%s to %s port %d: got %q, %v; want %q", network, to, port, got, err, want)
		}
	}
}

func expectError(t *testing.T, from *cnitest.Host, to netip.Addr, port uint16, want error) {
	t.Helper()
	if got, err := from.Ask("tcp", to, port, cnitest.Patience); !errors.Is(err, want) {
		t.Errorf("tcp to %s port %d: got %q, %v; want %v", to, port, got, err, want)
	}
}

func both(hostIP string, hostPort, port uint16) []cni.HostPort {
	return []cni.HostPort{
		{HostIP: hostIP, HostPort: hostPort, ContainerPort: port, Protocol: "tcp"},
		{HostIP: hostIP, HostPort: hostPort, ContainerPort: port, Protocol: "udp"},
	}
}

func TestPodsKeepTheirAddresses(t *testing.T) {
	openGate(t)
	a, b := cnitest.StartPod(t, "default", "a"), cnitest.StartPod(t, "default", "b")
	b.Serve(t, "b", 80)
	cnitest.Outside.Serve(t, "outside", 80)
	for i, f := range cnitest.Plan.Addresses.Families() {
		if slice := f.PodSlice(cnitest.Plan.Index); !slice.Contains(a.Addrs[i]) {
			t.Errorf("%s is not in %s", a.Addrs[i], slice)
		}
		expect(t, a.Host, b.Addrs[i], 80, "b", a.Addrs[i])
		expect(t, a.Host, f.Gateway(), 80, "outside", a.Addrs[i])
		expect(t, cnitest.Outside, b.Addrs[i], 80, "b", f.Gateway())
	}
	if err := a.Do(func() error {
		eth0, err := net.InterfaceByName("eth0")
		if err == nil && eth0.MTU != cnitest.Plan.MTU {
			t.Errorf("MTU %d", eth0.MTU)
		}
		return err
	}); err != nil {
		t.Error(err)
	}
	if err := b.Check(); err != nil {
		t.Error(err)
	}
}

func TestDelLeavesNothing(t *testing.T) {
	openGate(t)
	a, b := cnitest.StartPod(t, "default", "a"), cnitest.StartPod(t, "default", "b", both("", 8080, 80)...)
	b.Serve(t, "b", 80)
	flows := func() (n int) {
		for i, family := range []netlink.InetFamily{syscall.AF_INET, syscall.AF_INET6} {
			all, err := netlink.ConntrackTableList(netlink.ConntrackTable, family)
			if err != nil {
				t.Fatal(err)
			}
			for _, f := range all {
				if f.Reverse.SrcIP.Equal(b.Addrs[i].AsSlice()) {
					n++
				}
			}
		}
		return n
	}
	for i, node := range cnitest.Node.Addrs {
		expect(t, a.Host, node, 8080, "b", a.Addrs[i])
	}
	if flows() == 0 {
		t.Fatal("no flow was tracked")
	}
	if err := errors.Join(b.Del(), b.Del()); err != nil {
		t.Fatal(err)
	}
	if n := flows(); n != 0 {
		t.Errorf("%d flows outlived the pod", n)
	}
	for i, node := range cnitest.Node.Addrs {
		expectError(t, a.Host, node, 8080, syscall.ECONNREFUSED)
		expectError(t, cnitest.Node, b.Addrs[i], 80, syscall.EHOSTUNREACH)
		if _, err := os.Stat(string(cni.NodeState) + "/leases/" + b.Addrs[i].String()); err == nil {
			t.Errorf("%s is still leased", b.Addrs[i])
		}
	}
	if b.Check() == nil {
		t.Error("CHECK passes for a pod that is gone")
	}
}

func TestSecondDelClosesTheHostPorts(t *testing.T) {
	openGate(t)
	p := cnitest.StartPod(t, "default", "p", both("", 8080, 80)...)
	path := os.Getenv("PATH")
	t.Setenv("PATH", t.TempDir())
	if p.Del() == nil {
		t.Fatal("DEL passes with no nft")
	}
	t.Setenv("PATH", path)
	if err := p.Del(); err != nil {
		t.Fatal(err)
	}
	expectError(t, cnitest.Outside, cnitest.Node.Addrs[0], 8080, syscall.ECONNREFUSED)
}

func TestSecondAddChangesNothing(t *testing.T) {
	openGate(t)
	p := cnitest.StartPod(t, "default", "p")
	if err := p.Add(); err == nil || !strings.Contains(err.Error(), "connected already") {
		t.Errorf("got %v", err)
	}
	if err := p.Check(); err != nil {
		t.Error(err)
	}
}

func TestConcurrentPodsGetDistinctAddresses(t *testing.T) {
	openGate(t)
	pods := make([]*cnitest.Pod, 8)
	var wg sync.WaitGroup
	for i := range pods {
		pods[i] = cnitest.NewPod(t, "default", fmt.Sprint("p", i), both("", uint16(9000+i), 80)...)
		wg.Go(func() {
			if err := pods[i].Add(); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	if t.Failed() {
		return
	}
	var seen []netip.Addr
	for i, p := range pods {
		for _, addr := range p.Addrs {
			if slices.Contains(seen, addr) {
				t.Errorf("%s was given twice", addr)
			}
			seen = append(seen, addr)
		}
		p.Serve(t, fmt.Sprint("p", i), 80)
		expect(t, cnitest.Outside, cnitest.Node.Addrs[0], uint16(9000+i), fmt.Sprint("p", i), cnitest.Outside.Addrs[0])
	}
}

func TestForgedSourceIsDropped(t *testing.T) {
	openGate(t)
	a, b, c := cnitest.StartPod(t, "default", "a"), cnitest.StartPod(t, "default", "b"), cnitest.StartPod(t, "default", "c")
	var sink net.PacketConn
	if err := b.Do(func() (err error) { sink, err = net.ListenPacket("udp", ":7"); return }); err != nil {
		t.Fatal(err)
	}
	defer sink.Close()
	for i := range a.Addrs {
		// The honest datagram goes last, and so arrives first only if the others are dropped.
		for _, source := range []netip.Addr{c.Addrs[i], cnitest.Outside.Addrs[i], a.Addrs[i]} {
			if err := a.IP(fmt.Sprintf("addr replace %s dev lo", source)); err != nil {
				t.Fatal(err)
			}
			conn, err := a.Dial(&net.Dialer{LocalAddr: &net.UDPAddr{IP: source.AsSlice()}}, "udp", b.Addrs[i], 7)
			if err == nil {
				_, err = conn.Write([]byte(source.String()))
				conn.Close()
			}
			if err != nil {
				t.Fatal(err)
			}
		}
		buf := make([]byte, 64)
		_ = sink.SetReadDeadline(time.Now().Add(cnitest.Patience))
		if n, _, err := sink.ReadFrom(buf); string(buf[:n]) != a.Addrs[i].String() {
			t.Errorf("got %q, %v; want only %s", buf[:n], err, a.Addrs[i])
		}
	}
}

func TestHostPorts(t *testing.T) {
	openGate(t)
	node := cnitest.Node.Addrs
	all := cnitest.StartPod(t, "default", "all", both("", 8080, 80)...)
	local := cnitest.StartPod(t, "default", "local", both("127.0.0.1", 8081, 80)...)
	bound := cnitest.StartPod(t, "default", "bound", both(node[0].String(), 8081, 80)...)
	all.Serve(t, "all", 80)
	local.Serve(t, "local", 80)
	bound.Serve(t, "bound", 80)
	if err := cni.Install(cnitest.Plan); err != nil {
		t.Fatal("a second Install:", err)
	}
	var gateways []netip.Addr
	for i, f := range cnitest.Plan.Addresses.Families() {
		gateways = append(gateways, f.PodSlice(cnitest.Plan.Index).Addr().Next())
		expect(t, cnitest.Outside, node[i], 8080, "all", f.Gateway())
		expect(t, cnitest.Node, node[i], 8080, "all", node[i])
		expect(t, local.Host, node[i], 8080, "all", local.Addrs[i])
		expect(t, all.Host, node[i], 8080, "all", gateways[i])
	}
	expect(t, cnitest.Node, loopback, 8080, "all", gateways[0])
	expect(t, cnitest.Node, loopback, 8081, "local", gateways[0])
	expect(t, cnitest.Node, node[0], 8081, "bound", node[0])
	expectError(t, cnitest.Node, node[1], 8081, syscall.ECONNREFUSED)
	expectError(t, cnitest.Node, netip.IPv6Loopback(), 8080, syscall.ECONNREFUSED)
	expectError(t, all.Host, cnitest.Outside.Addrs[0], 8080, syscall.ECONNREFUSED)
}

func TestHostPortDoesNotOpenTheNodesLoopback(t *testing.T) {
	openGate(t)
	p := cnitest.StartPod(t, "default", "p", both("", 8080, 80)...)
	cnitest.Node.Serve(t, "node", 7)
	gateway := cnitest.Plan.Addresses.IPv4.PodSlice(cnitest.Plan.Index).Addr().Next()
	err := errors.Join(
		p.Do(func() error { return os.WriteFile("/proc/sys/net/ipv4/conf/all/route_localnet", []byte("1"), 0) }),
		p.IP("addr del 127.0.0.1/8 dev lo", "route add 127.0.0.1 via "+gateway.String()))
	if err != nil {
		t.Fatal(err)
	}
	expect(t, p.Host, gateway, 7, "node", p.Addrs[0])
	if got, err := p.Ask("tcp", loopback, 7, 300*time.Millisecond); err == nil {
		t.Errorf("the pod reached the node's loopback: %s", got)
	}
}

func TestUDPClientFollowsAHostPort(t *testing.T) {
	openGate(t)
	conn, err := cnitest.Outside.Dial(new(net.Dialer), "udp", cnitest.Node.Addrs[0], 5353)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	if _, err := cnitest.Exchange(conn, cnitest.Patience); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Fatalf("before any pod: %v", err)
	}
	var old *cnitest.Pod
	for _, name := range []string{"first", "second"} {
		p := cnitest.StartPod(t, "default", name, both("", 5353, 53)...)
		p.Serve(t, name, 53)
		if old != nil {
			if err := old.Del(); err != nil {
				t.Fatal(err)
			}
		}
		if got, err := cnitest.Exchange(conn, cnitest.Patience); !strings.HasPrefix(got, name) {
			t.Errorf("got %q, %v; want %s", got, err, name)
		}
		old = p
	}
}

func TestAPIIsBeyondAPodsInfluence(t *testing.T) {
	openGate(t)
	cnitest.StartPod(t, "default", "p", both("", nodefs.APIPort, 80)...).Serve(t, "pod", 80)
	cnitest.Node.Serve(t, "api", nodefs.APIPort)
	if got, err := cnitest.Node.Ask("tcp", loopback, nodefs.APIPort, cnitest.Patience); !strings.HasPrefix(got, "api ") {
		t.Errorf("got %q, %v", got, err)
	}
	flows, err := netlink.ConntrackTableList(netlink.ConntrackTable, syscall.AF_INET)
	if err != nil {
		t.Fatal(err)
	}
	for _, f := range flows {
		if f.Forward.DstPort == nodefs.APIPort || f.Forward.SrcPort == nodefs.APIPort {
			t.Errorf("a full table would have refused %v", f)
		}
	}
}

func TestBadHostIP(t *testing.T) {
	openGate(t)
	err := cnitest.NewPod(t, "default", "p", both("1.2.3.4 }; flush ruleset", 80, 80)...).Add()
	if err == nil || !strings.Contains(err.Error(), "is not an IP address") {
		t.Errorf("got %v", err)
	}
}

func TestPodNeedsTheGate(t *testing.T) {
	gate(t, func(a cni.Attachment) error { return fmt.Errorf("no rules for %s/%s", a.Namespace, a.Name) })
	if err := cnitest.NewPod(t, "default", "p").Add(); err == nil || !strings.Contains(err.Error(), "no rules for default/p") {
		t.Errorf("got %v", err)
	}
}
