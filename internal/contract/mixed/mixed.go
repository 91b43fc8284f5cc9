// Package mixed describes a cluster that kelp did not make, whose network is
// Flannel with VXLAN, and a kelp node's place in it. The host's side and the
// node share these types.
package mixed

import (
	"net/netip"

	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/wire"
)

// Label is on every kelp node of such a cluster, with the value "true". A
// kubelet may not set kubernetes.io/running-in-user-namespace.
const Label = "kelp/rootless"

// CredentialFile is where a node that has just enrolled finds its first
// certificate and key. The kubelet keeps them, and all later ones, itself.
const CredentialFile = nodefs.Etc + "/enrolled.pem"

// Cluster is what a node learns of the cluster when it joins.
type Cluster struct {
	// Server is the API's URL, and ServerName the name in its certificate, if
	// that is another.
	Server     string `json:"server"`
	ServerName string `json:"serverName,omitempty"`
	CA         []byte `json:"ca"`

	Pods     netip.Prefix `json:"pods"`
	Services netip.Prefix `json:"services"`
	DNS      []string     `json:"dns,omitempty"`
	Domain   string       `json:"domain"`

	VNI       int    `json:"vni"`
	VXLANPort uint16 `json:"vxlanPort"`
	// MTU is that of the network between the hosts, if Flannel's settings give one.
	MTU int `json:"mtu,omitempty"`
}

// Node is a node's place in the cluster, for one start.
type Node struct {
	Cluster
	// Address is the host's, and the Node's InternalIP. The kubelet's port and
	// the VXLAN port are open there.
	Address     netip.Addr `json:"address"`
	KubeletPort uint16     `json:"kubeletPort"`
}

// EnrolCommand is the command of kelp-kube that reads a Request and prints
// Reports. It runs on the host.
const EnrolCommand = "enrol"

// The formats of EnrolCommand's input and output.
var (
	RequestFormat = wire.Format[Request]{MaxBytes: 64 << 20}
	ReportFormat  = wire.Format[Report]{MaxBytes: 4 << 20}
)

// Request asks for a node's place in a cluster.
type Request struct {
	// Kubeconfig is the content of the user's file at Path.
	Kubeconfig []byte `json:"kubeconfig"`
	Path       string `json:"path"`
	Name       string `json:"name"`
	// MachineID tells a node that joins again from another of its name.
	MachineID string        `json:"machineID,omitempty"`
	Config    config.Config `json:"config"`
}

// Report has one of its fields. All but a Note are the last.
type Report struct {
	Note      string     `json:"note,omitempty"`
	Failure   string     `json:"failure,omitempty"`
	Enrolment *Enrolment `json:"enrolment,omitempty"`
}

// Enrolment is the answer to a Request.
type Enrolment struct {
	Cluster Cluster `json:"cluster"`
	// Credential is the kubelet's certificate and key, as PEM.
	Credential []byte `json:"credential"`
}
