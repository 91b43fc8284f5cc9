package member

import "net/netip"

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

// MeshHint is what to check when the other nodes do not answer.
const MeshHint = "a control-plane node must be up, and no firewall may block the UDP port that kelp status shows there"
