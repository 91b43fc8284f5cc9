// Package config reads and checks the file that a user gives to kelp up. Each
// section has its own file here, with its type and its checks. A field's
// comment and its enum tag are for users too: make generate turns them into
// docs/reference.md and the schema.
package config

import (
	"errors"
	"fmt"
	"net/netip"
)

// APIVersion is the version of the file format.
const APIVersion = "kelp/v1"

// Config is the user's file. Its zero value is the default cluster.
type Config struct {
	// APIVersion is the version of the file's format.
	APIVersion string `json:"apiVersion,omitempty" enum:"kelp/v1"`
	// Kind may be left out; the only kind is Cluster.
	Kind string `json:"kind,omitempty" enum:"Cluster"`
	// Nodes is how many nodes `kelp up` runs on this host, from 1 to 32, or a list with
	// an entry for each. The default is 1. The first node has the control plane.
	Nodes Nodes `json:"nodes,omitzero"`
	// NodeSettings apply to every node on this host.
	NodeSettings
	// Manifests are YAML or JSON files, or folders of such files, whose objects each
	// `kelp up` applies. They may have 32 MiB in all.
	Manifests []string `json:"manifests,omitempty"`
	// AdvertiseAddress is the host's address at which nodes on other hosts reach this
	// node. Other hosts can join a cluster only if it is set.
	AdvertiseAddress netip.Addr `json:"advertiseAddress,omitzero"`
	// MeshPort is the host's UDP port for traffic between nodes. By default it has the
	// same number as the API's port. In a Flannel cluster, it is the VXLAN port.
	MeshPort uint16 `json:"meshPort,omitempty"`
	// Mounts are the folders and files of the host that the node can see. There may be
	// up to 256.
	Mounts   []Mount       `json:"mounts,omitempty"`
	Network  Network       `json:"network,omitzero"`
	Images   Images        `json:"images,omitzero"`
	Registry LocalRegistry `json:"registry,omitzero"`
	// UserNamespaces configures the blocks of IDs that pods with `hostUsers: false`
	// get. IDs are numbered as in the node, where 0 is you and your subordinate IDs
	// start at 1.
	UserNamespaces UserNamespaces `json:"userNamespaces,omitzero"`
	// Runtime is the OCI runtime for pods that name no RuntimeClass. The default is
	// runc, which kelp includes; crun must be on your PATH. If crun does not report
	// support for ID-mapped mounts, as version 1.8 does not, pods with `hostUsers:
	// false` are refused.
	Runtime string  `json:"runtime,omitempty" enum:"runc crun"`
	GVisor  GVisor  `json:"gvisor,omitzero"`
	Sysctls Sysctls `json:"sysctls,omitzero"`
	CDI     CDI     `json:"cdi,omitzero"`
	// Devices are devices of the host that containers can ask for, and that have no CDI
	// spec. There may be up to 256.
	Devices   []Device  `json:"devices,omitempty"`
	Storage   Storage   `json:"storage,omitzero"`
	Snapshots Snapshots `json:"snapshots,omitzero"`
	// FeatureGates apply to every Kubernetes component. kelp turns on
	// UserNamespacesHostNetworkSupport by default.
	FeatureGates map[string]bool `json:"featureGates,omitempty"`
	Etcd         Etcd            `json:"etcd,omitzero"`
	APIServer    APIServer       `json:"apiServer,omitzero"`
	// ControllerManager configures kube-controller-manager.
	ControllerManager Component `json:"controllerManager,omitzero"`
	// Scheduler configures kube-scheduler.
	Scheduler Component `json:"scheduler,omitzero"`
	Kubelet   Kubelet   `json:"kubelet,omitzero"`
	KubeProxy KubeProxy `json:"kubeProxy,omitzero"`

	// zeros are the fields that the file sets to their zero value, for Over.
	zeros map[string]any
	// kindNotes is not nil if the file was kind's.
	kindNotes []string
}

// Validate reports every field that is wrong, each by its path.
func (c *Config) Validate() error {
	return errors.Join(
		c.validateNodes(),
		c.validateMounts(),
		c.Network.validate(),
		c.Images.validate(),
		c.validateManifests(),
		c.validateUserNamespaces(),
		c.GVisor.UserNamespaceAnnotation.validate(),
		c.validateRuntime(),
		c.CDI.validate(),
		c.validateDevices(),
		c.Snapshots.validate(),
		c.Etcd.validate(),
		c.validateComponents(),
	)
}

// FieldError is a fault in one field.
type FieldError struct {
	// Path is the field as the user writes it, such as mounts[0].host.
	Path    string
	Problem string
}

func (e *FieldError) Error() string { return e.Path + ": " + e.Problem }

func fieldErrorf(path, format string, args ...any) error {
	return &FieldError{Path: path, Problem: fmt.Sprintf(format, args...)}
}

func tooMany(path string, entries, limit int) error {
	return fieldErrorf(path, "has %d entries, and the limit is %d", entries, limit)
}
