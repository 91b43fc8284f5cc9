// Package plan is what the host decides about a node before it starts, and
// the settings that may change while it runs. A Node crosses into the sandbox
// once. Settings are numbered, and each new revision reaches every part that acts
// on them as a Change.
package plan

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/config"
	"kelp/internal/contract/member"
	"kelp/internal/contract/mixed"
	"kelp/internal/contract/nodefs"
)

// Node is the plan of one node.
type Node struct {
	Cluster string `json:"cluster"`
	// Name is the name of the Node object, and the node's hostname.
	Name string `json:"name"`
	Role Role   `json:"role,omitempty"`
	// Index selects the node's address and its slice of the pod range.
	Index     int        `json:"index"`
	Addresses addrs.Plan `json:"addresses"`
	// Member is the node as the others know it. It is nil where none can join.
	Member *member.Member `json:"member,omitempty"`
	// Servers are the indexes of the control-plane nodes, as last known.
	Servers []int `json:"servers,omitempty"`
	// Mixed is the cluster of a MixedWorker, and nil in any other role.
	Mixed *mixed.Node `json:"mixed,omitempty"`
	// MTU is the MTU of the node's eth0, and so of the pods' links.
	MTU int `json:"mtu"`
	// UIDs and GIDs count the IDs that exist in the node, from 0 up with no gap.
	UIDs uint32 `json:"uids"`
	GIDs uint32 `json:"gids"`
	// MoreIDs says what to ask the admin for, to give pods more blocks of IDs.
	// Only the host knows the user's name and a free range.
	MoreIDs string `json:"moreIDs"`
	// Snapshotter is "overlayfs", or "native" where overlays cannot be mounted.
	Snapshotter string `json:"snapshotter"`
	// Cgroups lists the controllers of the cgroup v2 subtree that the node may
	// write to, such as "cpu", "memory" and "pids". A host may delegate only
	// some. With none, the node makes no cgroups at all.
	Cgroups []string `json:"cgroups,omitempty"`
	// Allowance is what kelp was started with of the machine.
	Allowance Allowance `json:"allowance,omitzero"`
	// Kernel is what keeps pods from taking all CPU time and processes without cgroups.
	Kernel Kernel `json:"kernel,omitzero"`
	// HostMounts are the host's files that runtime: crun, devices and shared volumes need.
	HostMounts []config.Mount `json:"hostMounts,omitempty"`
	// SharedFolderID is the same on all nodes that reach the same shared volumes, and empty without any.
	SharedFolderID string `json:"sharedFolderID,omitempty"`
	// WasUp is set for a cluster that has been up before, and so may hold the
	// user's objects.
	WasUp bool `json:"wasUp"`
	// NewSettings is set if the settings of Kubernetes' components differ from
	// those with which the cluster was last up.
	NewSettings bool `json:"newSettings,omitempty"`
	// UserHome is the user's home on the host, which a pod's hostPath may mean.
	UserHome string `json:"userHome,omitempty"`
	// Folder is for messages.
	Folder Folder `json:"folder"`
	// Config is the user's configuration, checked. In the node it lacks the
	// settings that can change, which are in Settings.
	Config config.Config `json:"config"`
}

// Allowance is a share of a machine, such as a batch job's. A field is 0 where
// the share is the whole.
type Allowance struct {
	CPUs        int    `json:"cpus,omitempty"`
	MemoryBytes uint64 `json:"memoryBytes,omitempty"`
}

// Kernel is how the host's kernel shares out CPU time and processes.
type Kernel struct {
	// MaxProcesses is the lowest of the limits on the user's processes and threads.
	MaxProcesses uint64 `json:"maxProcesses"`
	// OwnPIDMax is set if each PID namespace has its own kernel.pid_max, as since Linux 6.14.
	OwnPIDMax bool `json:"ownPIDMax"`
	// TimeSlices is set if a thread can choose its time slice, as since Linux 6.12.
	TimeSlices bool `json:"timeSlices"`
	// Autogroup is set if the kernel weighs sessions, and not threads, where no cgroup says otherwise.
	Autogroup bool `json:"autogroup"`
}

// IP is the node's primary InternalIP.
func (n *Node) IP() netip.Addr { return n.Addresses.IPv4.Node(n.Index) }

// Shared reports whether the node can be reached from other hosts.
func (n *Node) Shared() bool { return n.Member != nil && !n.Member.Endpoint.Addr().IsLoopback() }

// Proven reports whether the cluster has been up with these settings. Only then
// are the user's objects to blame for a start that does not finish, and it goes
// on so that they can be mended. Settings can be mended with the cluster down.
func (n *Node) Proven() bool { return n.WasUp && !n.NewSettings }

// SingleID reports whether the user's own ID is the only one in the node.
func (n *Node) SingleID() bool { return n.UIDs == 1 }

// Controls reports whether the node has a cgroup controller, and so whether
// the kernel enforces that kind of limit.
func (n *Node) Controls(controller string) bool { return slices.Contains(n.Cgroups, controller) }

// Mounts are all that the node sees of the host's files.
func (n *Node) Mounts() []config.Mount { return slices.Concat(n.HostMounts, n.Config.Mounts) }

// Load reads the plan from inside the node.
func Load() (*Node, error) {
	data, err := os.ReadFile(nodefs.Plan)
	if err != nil {
		return nil, fmt.Errorf("this program runs only inside a kelp node: %w", err)
	}
	var n Node
	if err := json.Unmarshal(data, &n); err != nil {
		return nil, fmt.Errorf("read %s: %w", nodefs.Plan, err)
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
