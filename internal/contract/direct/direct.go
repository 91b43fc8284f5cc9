// Package direct is what the host and a pod's shim agree on about direct sockets: the
// host's own TCP sockets, which take the place of a pod's.
//
// Every connection is first made in the ordinary way, so NetworkPolicy, Services and the
// egress rules decide about it as about any other. Before a byte has moved, the host seals
// its own socket for it, and hands that to the shim.
package direct

import (
	"net/netip"
	"time"

	"kelp/internal/sys/wire"
)

// Annotation is how a pod asks for direct sockets, with the value "true".
const Annotation = "kelp/direct-sockets"

// Mark is the type of service of a handshake that an Offer may follow. It is a code
// point for local use. A pod's accept waits only for such a connection.
const Mark = 0b000111 << 2

// Patience bounds the wait for an Offer, or for another host. The connection then stays an ordinary one.
const Patience = 500 * time.Millisecond

// Flow is a TCP connection, as one of its ends sees it.
type Flow struct {
	Local netip.AddrPort `json:"local"`
	Peer  netip.AddrPort `json:"peer"`
}

// Reverse is the connection as its other end sees it.
func (f Flow) Reverse() Flow { return Flow{Local: f.Peer, Peer: f.Local} }

// Unmap gives IPv4 addresses the form that they have in packets.
func (f Flow) Unmap() Flow {
	return Flow{netip.AddrPortFrom(f.Local.Addr().Unmap(), f.Local.Port()), netip.AddrPortFrom(f.Peer.Addr().Unmap(), f.Peer.Port())}
}

// Kind says where a direct socket leads.
type Kind uint16

// The kinds.
const (
	// Outward is from a pod to the outside.
	Outward Kind = iota + 1
	// Published is from a client of a published port to a pod.
	Published
	// Mesh is between pods on two hosts.
	Mesh
)

// Offer is what the host says at the socket of a pod, which is named by PodSocket.
// If the shim wants the connection, it answers with the Flow as its program sees it.
// The host then sends the socket, or hangs up if the connection is to stay ordinary.
type Offer struct {
	Kind Kind `json:"kind"`
	Flow Flow `json:"flow"`
}

// Request is what a shim says at nodefs.DirectSocketName, for a connection to a pod on another
// host. The host sends a socket or hangs up. The other pod gets its own socket only once
// the shim has sent the byte Commit on that one.
type Request struct {
	// Flow is as the packets have it, and Shown as the program sees it.
	Flow  Flow `json:"flow"`
	Shown Flow `json:"shown"`
}

// Commit is the last byte of the hosts' handshake.
const Commit = 1

// The formats of the messages.
var (
	OfferFormat   = wire.Format[Offer]{MaxBytes: 400}
	FlowFormat    = wire.Format[Flow]{MaxBytes: 400}
	RequestFormat = wire.Format[Request]{MaxBytes: 400}
)

// PodSocket is the name, in nodefs.Sockets, at which the pod with an address takes offers.
func PodSocket(pod netip.Addr) string { return "direct-" + pod.Unmap().WithZone("").String() + ".sock" }
