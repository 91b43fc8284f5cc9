package uplink

import (
	"encoding/binary"
	"fmt"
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

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/ports"
	"kelp/internal/host/net/mesh"
)

// These tests count packets, and so hold on a machine of any speed.

const sinkPort = 9

// startMeasuredMesh returns once both nodes know the path's MTU.
func startMeasuredMesh(t *testing.T) (a, b *meshNode) {
	a, b = startMesh(t)
	for _, n := range []*meshNode{a, b} {
		n.awaitPeer("the path is measured", func(p mesh.Peer) bool { return p.MTU == 1500 })
	}
	b.serve(b.node, sinkPort, func(conn *net.TCPConn) { _, _ = io.Copy(io.Discard, conn) })
	return a, b
}

func (n *meshNode) meshCounts() (counts netlink.LinkStatistics) {
	n.check(n.node.Do(func() error {
		link, err := netlink.LinkByName(nodefs.MeshLink)
		if err == nil {
			counts = *link.Attrs().Statistics
		}
		return err
	}))
	return counts
}

// upload sends size bytes to a sink. It returns the share of the bytes that the
// mesh lost, and the mean size of the packets that entered it.
func (n *meshNode) upload(to *meshNode, conn net.Conn, size int) (lost float64, packetSize uint64) {
	n.Helper()
	sentBefore, gotBefore := n.meshCounts(), to.meshCounts()
	must(conn.Write(make([]byte, size)))(n.T)
	n.check(conn.(*net.TCPConn).CloseWrite())
	must(io.ReadAll(conn))(n.T)
	sent, got := n.meshCounts(), to.meshCounts()
	bytes := sent.TxBytes - sentBefore.TxBytes
	return 1 - float64(got.RxBytes-gotBefore.RxBytes)/float64(bytes), bytes / (sent.TxPackets - sentBefore.TxPackets)
}

func TestMeshDoesNotMultiplyLoss(t *testing.T) {
	for _, percent := range []int{1, 3} {
		t.Run(fmt.Sprint(percent, "%"), func(t *testing.T) {
			a, b := startMeasuredMesh(t)
			a.root("ip link set eth0 gso_max_segs 1")
			a.check(b.host.SetLoss(percent))
			for _, pod := range []netip.Addr{b.pod4, b.pod6} {
				// The bursts that are on their way before the first report may be lost too.
				lost, _ := a.upload(b, must(a.dial(a.node, "tcp", anyone, at(pod, sinkPort)))(t), 16<<20)
				if t.Logf("%.1f%% of the bytes to %s were lost", 100*lost, pod); lost > 2*float64(percent)/100+0.02 {
					t.Errorf("that is too many where %d%% of the datagrams are", percent)
				}
			}
		})
	}
}

func TestPublishedPortSendsWholeBurstsToAnotherNode(t *testing.T) {
	a, b := startMeasuredMesh(t)
	a.publish(ports.Listener{Protocol: ports.TCP, Port: 8080, Targets: []netip.AddrPort{at(b.pod4, sinkPort)}})
	// kube-proxy does this for a Service.
	a.check(a.node.Do(func() error {
		return exec.Command("nft", "table ip nat { chain leave { type nat hook postrouting priority srcnat; oifname "+nodefs.MeshLink+" masquerade; }; }").Run()
	}))
	conn := must(a.dial(a.user, "tcp", anyone, at(loopback4, 8080)))(t)
	if _, size := a.upload(b, conn, 64<<20); size < 16<<10 {
		t.Errorf("the packets have %d bytes on average", size)
	}
}

func TestMeshDoesNotWakeTheKeeper(t *testing.T) {
	a, _ := startMeasuredMesh(t)
	keeper, meshProcess := a.host.ProcDir(a.signal(keeperWord, 0)), a.host.ProcDir(a.signal(mesh.Entry, 0))
	// These are the mesh's UDP socket and its link.
	for _, fd := range []string{"/fd/3", "/fd/4"} {
		inode := fmt.Sprintf(" ino:%x ", must(os.Stat(meshProcess+fd))(t).Sys().(*syscall.Stat_t).Ino)
		watches := func(process string) bool {
			return slices.ContainsFunc(must(filepath.Glob(process+"/fdinfo/*"))(t), func(path string) bool {
				info, _ := os.ReadFile(path) // The descriptor may have closed.
				return strings.Contains(string(info), inode)
			})
		}
		if watches(keeper) || !watches(meshProcess) {
			t.Errorf("%s is in an epoll set of the keeper's: %t, and of the mesh's: %t", fd, watches(keeper), watches(meshProcess))
		}
	}
}

func TestMeshKeepsOrder(t *testing.T) {
	a, b := startMeasuredMesh(t)
	var heard *net.UDPConn
	b.check(b.node.Do(func() (err error) {
		heard, err = net.ListenUDP("udp", &net.UDPAddr{Port: sinkPort})
		return err
	}))
	defer heard.Close()
	b.check(heard.SetDeadline(time.Now().Add(patience)))
	conn := must(a.dial(a.node, "udp", anyone, at(b.pod4, sinkPort)))(t)
	go func() {
		// Large ones take longer to encrypt than the small ones that follow them.
		data := make([]byte, 60000)
		for serial := uint64(1); t.Context().Err() == nil; serial++ {
			binary.BigEndian.PutUint64(data, serial)
			_, _ = conn.Write(data[:[]int{len(data), len(data), 8, 1000, 1000}[serial%5]])
		}
	}()
	data, last := make([]byte, 8), uint64(0)
	for range 10000 {
		must(heard.Read(data))(t)
		serial := binary.BigEndian.Uint64(data)
		if serial <= last {
			t.Fatalf("datagram %d came after %d", serial, last)
		}
		last = serial
	}
}
