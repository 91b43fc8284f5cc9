package plan

// Role is a node's part in its cluster. It never changes.
type Role string

// The roles.
const (
	// First is the node with which the cluster began. It has a control plane.
	First Role = ""
	// ControlPlane is a control-plane node that has joined later.
	ControlPlane Role = "control-plane"
	// Worker has joined with no control plane.
	Worker Role = "worker"
	// Sibling is a worker on the first node's host, which starts and stops with it.
	Sibling Role = "sibling"
	// MixedWorker is a worker of a cluster that is not kelp's.
	MixedWorker Role = "mixed-worker"
)

// HasJoined reports whether the cluster began with another node.
func (r Role) HasJoined() bool { return r != First }

// IsWorker reports whether the node has no control plane, and so no keys but its own.
func (r Role) IsWorker() bool { return r != First && r != ControlPlane }

// IsSibling reports whether the node shares the first node's host and loopback.
func (r Role) IsSibling() bool { return r == Sibling }

// IsMixed reports whether the node's cluster is not kelp's.
func (r Role) IsMixed() bool { return r == MixedWorker }
