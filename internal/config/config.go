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
	// Nodes is how many nodes kelp up runs on this host. The default is one.
	Nodes int `json:"nodes,omitempty"`
	// AdvertiseAddress is the host's address at which other hosts' nodes reach
	// this one. Without it, none can join a new cluster.
	AdvertiseAddress netip.Addr `json:"advertiseAddress,omitzero"`
	// MeshPort is the host's UDP port for traffic between nodes. The default has
	// the number of the API's port. In a Flannel cluster it is the port of VXLAN.
	MeshPort uint16 `json:"meshPort,omitempty"`
	// Mounts are the host folders and files that the node can see, up to 256.
	Mounts  []Mount `json:"mounts,omitempty"`
	Network Network `json:"network,omitzero"`
	Images  Images  `json:"images,omitzero"`
	// UserNamespaces sets the blocks of IDs for pods with `hostUsers: false`. IDs
	// are numbered as in the node, where your subordinate IDs start at 1.
	UserNamespaces UserNamespaces `json:"userNamespaces,omitzero"`
	// Runtime runs the pods that name no RuntimeClass: by default runc, which kelp
	// carries, or crun from your PATH. With a crun that does not report ID-mapped
	// mounts, such as 1.8, `hostUsers: false` is refused.
	Runtime string  `json:"runtime,omitempty" enum:"runc crun"`
	GVisor  GVisor  `json:"gvisor,omitzero"`
	Sysctls Sysctls `json:"sysctls,omitzero"`
	CDI     CDI     `json:"cdi,omitzero"`
	// FeatureGates apply to every Kubernetes component. kelp turns on
	// UserNamespacesHostNetworkSupport.
	FeatureGates map[string]bool `json:"featureGates,omitempty"`
	APIServer    APIServer       `json:"apiServer,omitzero"`
	// ControllerManager configures kube-controller-manager.
	ControllerManager Component `json:"controllerManager,omitzero"`
	// Scheduler configures kube-scheduler.
	Scheduler Component `json:"scheduler,omitzero"`
	Kubelet   Kubelet   `json:"kubelet,omitzero"`
	KubeProxy KubeProxy `json:"kubeProxy,omitzero"`
}

// Validate reports every field that is wrong, each by its path.
func (c *Config) Validate() error {
	return errors.Join(
		c.validateNodes(),
		c.validateMounts(),
		c.Network.validate(),
		c.Images.validate(),
		c.validateUserNamespaces(),
		c.GVisor.UserNamespaceAnnotation.validate(),
		c.validateRuntime(),
		c.CDI.validate(),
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
