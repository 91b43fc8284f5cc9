// Package member describes the nodes of a cluster that spans hosts. A node is a
// member for as long as its Node object exists with this package's annotations.
// Only the control plane may write them, except for the endpoint.
package member

import (
	"cmp"
	"crypto/ecdh"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"net/netip"
	"strconv"
)

// The annotations of a member's Node.
const (
	IndexAnnotation        = "kelp/index"
	IdentityAnnotation     = "kelp/identity"
	MeshKeyAnnotation      = "kelp/mesh-key"
	ControlPlaneAnnotation = "kelp/control-plane"
	// EndpointAnnotation is the node's own to change, as its host moves.
	EndpointAnnotation = "kelp/endpoint"
)

// StoppedAnnotation is set by a node as it stops. AbsentTaint keeps new pods off
// such a node, and off one that the control plane has not heard from since its start.
const StoppedAnnotation, AbsentTaint = "kelp/stopped", "kelp/absent"

// VacantAnnotation marks a Node of a restored cluster that waits for a node to join under
// its name. It stays until that node's kubelet registers.
const VacantAnnotation = "kelp/vacant"

// Guarded are the annotations that a node may not change.
var Guarded = []string{IndexAnnotation, IdentityAnnotation, MeshKeyAnnotation, ControlPlaneAnnotation, VacantAnnotation}

// Member is one node, as the others need to know it.
type Member struct {
	Name string `json:"name"`
	// Index selects its address and its slice of the pod range.
	Index int `json:"index"`
	// Identity is the fingerprint of the key by which the control plane knows it.
	Identity string `json:"identity,omitempty"`
	// MeshKey is its public WireGuard key, and Endpoint its host's UDP address.
	MeshKey  Key            `json:"meshKey"`
	Endpoint netip.AddrPort `json:"endpoint,omitzero"`
	// API is the TCP address of its host at which others join. Only a
	// control-plane node has one.
	API netip.AddrPort `json:"api,omitzero"`
}

// ControlPlane reports whether the node runs etcd and an API server.
func (m Member) ControlPlane() bool { return m.API.IsValid() }

// FromNode reads a Node's annotations. It reports false for one that is no member.
func FromNode(name string, annotations map[string]string) (Member, bool) {
	m := Member{Name: name, Identity: annotations[IdentityAnnotation]}
	m.Endpoint, _ = netip.ParseAddrPort(annotations[EndpointAnnotation])
	m.API, _ = netip.ParseAddrPort(annotations[ControlPlaneAnnotation])
	index, err := strconv.ParseUint(annotations[IndexAnnotation], 10, 16)
	m.Index = int(index)
	return m, cmp.Or(err, m.MeshKey.UnmarshalText([]byte(annotations[MeshKeyAnnotation]))) == nil
}

// Annotations is the reverse of FromNode.
func (m Member) Annotations() map[string]string {
	a := map[string]string{IndexAnnotation: strconv.Itoa(m.Index), MeshKeyAnnotation: m.MeshKey.String()}
	if m.Identity != "" {
		a[IdentityAnnotation] = m.Identity
	}
	if m.Endpoint.IsValid() {
		a[EndpointAnnotation] = m.Endpoint.String()
	}
	if m.API.IsValid() {
		a[ControlPlaneAnnotation] = m.API.String()
	}
	return a
}

// Key is a WireGuard key, private or public. As text it is base64.
type Key [32]byte

// NewKey makes a private key.
func NewKey() (k Key) {
	_, _ = rand.Read(k[:])
	return k
}

// Public returns the public half of a private key.
func (k Key) Public() Key {
	private, _ := ecdh.X25519().NewPrivateKey(k[:]) // Any 32 bytes will do.
	return Key(private.PublicKey().Bytes())
}

func (k Key) String() string { return base64.StdEncoding.EncodeToString(k[:]) }

// MarshalText implements encoding.TextMarshaler.
func (k Key) MarshalText() ([]byte, error) { return []byte(k.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (k *Key) UnmarshalText(text []byte) error {
	raw, err := base64.StdEncoding.AppendDecode(nil, text)
	if err != nil || len(raw) != len(k) {
		return errors.New("a WireGuard key is 32 bytes in base64")
	}
	*k = Key(raw)
	return nil
}
