package mesh

import (
	"net"
	"net/netip"
	"os"
	"time"

	"golang.zx2c4.com/wireguard/device"

	"kelp/internal/contract/member"
	"kelp/internal/host/net/direct"
)

// DirectFiles are what the mesh needs for direct sockets.
type DirectFiles struct {
	// Node is the listener for the node's shims, and Others is from direct.Listen.
	Node, Others *os.File
	// Sockets is the folder that the node knows as nodefs.Sockets.
	Sockets *os.File
}

// serveDirect makes direct sockets for as long as the process lives. The mesh does
// that, since it has the keys and knows where the other hosts are.
func (ps *peers) serveDirect(f DirectFiles) error {
	node, err := net.FileListener(f.Node)
	if err != nil {
		return err
	}
	others, err := net.FileListener(f.Others)
	if err != nil {
		return err
	}
	hosts := &direct.Hosts{Pods: direct.Pods{Seal: ps.Direct, Sockets: f.Sockets}, Key: ps.Mesh.PrivateKey, Owner: ps.ownerOfPod}
	go hosts.Serve(node.(*net.UnixListener), others)
	return nil
}

func (ps *peers) ownerOfPod(pod netip.Addr) (_ member.Member, heard netip.Addr, ok bool) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	for _, m := range ps.members {
		for _, f := range ps.Spec.Families() {
			if !f.PodSlice(m.Index).Contains(pod) {
				continue
			}
			if p := ps.byKey[m.MeshKey]; p != nil && time.Since(p.handshake) < device.RejectAfterTime && ps.usable(p.heard) {
				heard = p.heard.Addr()
			}
			return m, heard, true
		}
	}
	return member.Member{}, heard, false
}
