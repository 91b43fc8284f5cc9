package join

import (
	"net/netip"

	"kelp/internal/member"
	"kelp/internal/net/addrs"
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
	MeshKey  member.Key     `json:"meshKey"`
	Endpoint netip.AddrPort `json:"endpoint"`
	// API is set to join as a control-plane node.
	API netip.AddrPort `json:"api,omitzero"`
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
	CA        []byte          `json:"ca"`
	Addresses addrs.Plan      `json:"addresses"`
	Self      member.Member   `json:"self"`
	Members   []member.Member `json:"members"`
}
