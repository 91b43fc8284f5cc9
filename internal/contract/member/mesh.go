package member

import (
	"net/netip"

	"kelp/internal/sys/wire"
)

// Mesh is what the host's side needs to connect a node to the others.
type Mesh struct {
	// PrivateKey never enters the node.
	PrivateKey Key `json:"privateKey"`
	// Endpoint is the host's address as the other nodes reach it, and the UDP
	// port. With a loopback address, all nodes are on this host.
	Endpoint netip.AddrPort `json:"endpoint"`
	// Follow is set when the user gave no address, so that it may change with
	// the host's route to the control plane.
	Follow bool  `json:"follow,omitempty"`
	Peers  Peers `json:"peers"`
}

// MeshCall is how a node names all members to its mesh, and learns the host's own endpoint.
var MeshCall = wire.Call[[]Member, netip.AddrPort]{
	Request: wire.Format[[]Member]{MaxBytes: 1 << 20, MaxValues: 1 << 15},
	Reply:   wire.Format[netip.AddrPort]{MaxBytes: 1 << 10},
}

// MeshHint is what to check when the other nodes do not answer.
const MeshHint = "a control-plane node must be up, and no firewall may block the UDP port that kelp status shows there"
