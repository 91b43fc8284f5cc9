package member

import (
	"errors"
	"net/netip"

	"kelp/internal/contract/addrs"
)

// The groups that a token's bearer is in.
const (
	WorkerTokens       = "system:bootstrappers:kelp:worker"
	ControlPlaneTokens = "system:bootstrappers:kelp:control-plane"
)

// ApplicationAnnotation holds an Application, as JSON, on a joiner's
// certificate request.
const ApplicationAnnotation = "kelp/join"

// Application is what a joiner says of itself. Its name and identity are those
// of its certificate request.
type Application struct {
	MeshKey  Key            `json:"meshKey"`
	Endpoint netip.AddrPort `json:"endpoint"`
	// API is set to join as a control-plane node.
	API netip.AddrPort `json:"api,omitzero"`
	// KnowsRotation is set by a kelp that can use an authority from kelp rotate. The first release cannot.
	KnowsRotation bool `json:"knowsRotation,omitempty"`
}

// The paths that an API server offers to members alone. It knows a member by
// the key of its TLS certificate, so one whose certificates have expired can
// still get new ones.
const (
	PathPrefix = "/kelp/v1/"
	// PathWelcome answers with a Welcome.
	PathWelcome = PathPrefix + "welcome"
	// PathCredentials answers with pki.Files.
	PathCredentials = PathPrefix + "credentials"
	// PathLeave deletes the member's Node.
	PathLeave = PathPrefix + "leave"
)

// Welcome is what a member needs to know of its cluster.
type Welcome struct {
	Cluster string `json:"cluster"`
	// CA is the authority's current certificate, in DER.
	CA        []byte     `json:"ca"`
	Addresses addrs.Plan `json:"addresses"`
	Self      Member     `json:"self"`
	Members   []Member   `json:"members"`
}

// ErrNoMember means that the cluster has no member with this key.
var ErrNoMember = errors.New("this node is no longer a member of its cluster")
