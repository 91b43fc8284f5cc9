// Package plan is what the host decides about a node before it starts. The
// plan crosses into the sandbox once, and every component there acts on it.
package plan

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"kelp/internal/config"
	"kelp/internal/foreign"
	"kelp/internal/layout"
	"kelp/internal/member"
	"kelp/internal/net/addrs"
)

// Node is the plan of one node.
type Node struct {
	Cluster string `json:"cluster"`
	// Name is the name of the Node object, and the node's hostname.
	Name string `json:"name"`
	// Index selects the node's address and its slice of the pod range.
	Index     int        `json:"index"`
	Addresses addrs.Plan `json:"addresses"`
	// Member is the node as the others know it. It is nil where none can join.
	Member *member.Member `json:"member,omitempty"`
	// Joined is set for every node but the cluster's first, and Worker for those
	// of them that have no control plane, and so no keys but their own.
	Joined bool `json:"joined,omitempty"`
	Worker bool `json:"worker,omitempty"`
	// Sibling is set for a node that shares the first node's host and loopback.
	Sibling bool `json:"sibling,omitempty"`
	// Servers are the indexes of the control-plane nodes, as last known.
	Servers []int `json:"servers,omitempty"`
	// Foreign is set for a worker of a cluster that is not kelp's.
	Foreign *foreign.Node `json:"foreign,omitempty"`
	// MTU is the MTU of the node's eth0, and so of the pods' links.
	MTU int `json:"mtu"`
	// UIDs and GIDs count the IDs that exist in the node, from 0 up with no gap.
	UIDs uint32 `json:"uids"`
	GIDs uint32 `json:"gids"`
	// MoreIDs is a line for /etc/subuid and /etc/subgid that would give pods
	// more blocks of IDs. Only the host knows the user's name and a free range.
	MoreIDs string `json:"moreIDs"`
	// Snapshotter is "overlayfs", or "native" where overlays cannot be mounted.
	Snapshotter string `json:"snapshotter"`
	// Cgroups lists the controllers of the cgroup v2 subtree that the node may
	// write to, such as "cpu", "memory" and "pids". A host may delegate only
	// some. With none, the node makes no cgroups at all.
	Cgroups []string `json:"cgroups,omitempty"`
	// Allowance is what kelp was started with of the machine.
	Allowance Allowance `json:"allowance,omitzero"`
	// Borrowed are the host's files that runtime: crun and CDI devices need.
	Borrowed []config.Mount `json:"borrowed,omitempty"`
	// WasUp is set for a cluster that has been up before, and so may hold the
	// user's objects.
	WasUp bool `json:"wasUp"`
	// Config is the user's configuration, checked.
	Config config.Config `json:"config"`
}

// Allowance is a share of a machine, such as a batch job's. A field is 0 where
// the share is the whole.
type Allowance struct {
	CPUs        int    `json:"cpus,omitempty"`
	MemoryBytes uint64 `json:"memoryBytes,omitempty"`
}

// IP is the node's primary InternalIP.
func (n *Node) IP() netip.Addr { return n.Addresses.IPv4.Node(n.Index) }

// Shared reports whether the node can be reached from other hosts.
func (n *Node) Shared() bool { return n.Member != nil && !n.Member.Endpoint.Addr().IsLoopback() }

// SingleID reports whether the user's own ID is the only one in the node.
func (n *Node) SingleID() bool { return n.UIDs == 1 }

// Controls reports whether the node has a cgroup controller, and so whether
// the kernel enforces that kind of limit.
func (n *Node) Controls(controller string) bool { return slices.Contains(n.Cgroups, controller) }

// Mounts are all that the node sees of the host's files.
func (n *Node) Mounts() []config.Mount { return slices.Concat(n.Borrowed, n.Config.Mounts) }

// Load reads the plan from inside the node.
func Load() (*Node, error) {
	data, err := os.ReadFile(layout.Plan)
	if err != nil {
		return nil, fmt.Errorf("this program runs only inside a kelp node: %w", err)
	}
	var n Node
	if err := json.Unmarshal(data, &n); err != nil {
		return nil, fmt.Errorf("read %s: %w", layout.Plan, err)
	}
	return &n, nil
}

// Files are the files that the host gives a node at its start, by their path
// in the node. They live in memory, and only the node's root can read the
// secret ones.
type Files map[string]File

// File is one of Files.
type File struct {
	Data   []byte `json:"data"`
	Secret bool   `json:"secret,omitempty"`
}
