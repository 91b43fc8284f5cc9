package cluster

import (
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"net/netip"
	"time"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/config"
	"kelp/internal/contract/member"
	"kelp/internal/contract/mixed"
	"kelp/internal/contract/plan"
	"kelp/internal/host/probe"
	"kelp/internal/host/state"
)

func folderOf(c state.Cluster) plan.Folder { return plan.Folder{Name: c.Name, Data: c.Node().Data()} }

// decideRecord returns the record of a new cluster, or checks that an old one can run
// with these settings on this host.
func decideRecord(c state.Cluster, old *state.Record, cfg config.Config, caps probe.Capabilities, hostRanges []netip.Prefix) (state.Record, error) {
	if old == nil {
		wanted := wantedAddresses(cfg.Network)
		if err := checkWanted(wanted, hostRanges); err != nil {
			return state.Record{}, err
		}
		addresses, err := addrs.Choose(wanted, hostRanges)
		return state.Record{
			Name: c.Name, Created: time.Now().UTC().Truncate(time.Second), Addresses: addresses,
			Node: state.NodeRecord{MachineID: newMachineID(), IDs: caps.UsableIDs(), Snapshotter: caps.Snapshotter()},
		}, err
	}

	r := *old
	if err := checkFixed(c, r.Addresses, cfg.Network); err != nil {
		return r, err
	}
	var err error
	if r.Node.IDs, err = keepIDs(c, r.Node.IDs, caps); err != nil {
		return r, err
	}
	if r.Node.Snapshotter == "overlayfs" && !caps.Inside.Overlay.OK() {
		return r, fmt.Errorf("cluster %q keeps its images in overlays, which no longer work here: %s; move %s back to where they did, or use another --name", c.Name, caps.Inside.Overlay, c.Home)
	}
	return r, nil
}

// surroundings are what a start has found out beyond the record and the probes.
type surroundings struct {
	// self is nil where no node can join, and members are the nodes as last known.
	self    *member.Member
	members []member.Member
	// mixed is set in a cluster that is not kelp's.
	mixed *mixed.Node
	// hostMounts are the host's files that the settings need.
	hostMounts []config.Mount
	userHome   string
	// sharedFolderID is empty without a shared folder.
	sharedFolderID string
}

// planNode is the one place where a plan is made. It reads and changes nothing.
// r still has the settings of the last start.
func planNode(c state.Cluster, r *state.Record, cfg config.Config, host probe.Capabilities, at surroundings) plan.Node {
	n := plan.Node{
		Cluster:        c.NodeName(r),
		Name:           c.NodeName(r),
		Role:           r.Role(),
		Addresses:      r.Addresses,
		Member:         at.self,
		Mixed:          at.mixed,
		UIDs:           r.Node.IDs.UIDs.Size(),
		GIDs:           r.Node.IDs.GIDs.Size(),
		MoreIDs:        host.MoreIDs(cfg.UserNamespaces),
		Snapshotter:    r.Node.Snapshotter,
		Cgroups:        host.Cgroups.Controllers,
		Allowance:      host.Allowance,
		Kernel:         host.Sharing,
		HostMounts:     at.hostMounts,
		SharedFolderID: at.sharedFolderID,
		UserHome:       at.userHome,
		WasUp:          len(r.CA) > 0,
		NewSettings:    config.ComponentsDiffer(r.Config, cfg),
		Folder:         folderOf(c),
		Config:         cfg,
	}
	if n.Role.HasJoined() {
		n.Index = r.Joined.Index
		// Of another kind of cluster, the record has a URL and no name.
		if !n.Role.IsMixed() {
			n.Cluster = r.Joined.Cluster
		}
	}
	for _, m := range at.members {
		if m.ControlPlane() {
			n.Servers = append(n.Servers, m.Index)
		}
	}
	return n
}

func newMachineID() string {
	id := make([]byte, 16)
	_, _ = rand.Read(id)
	return hex.EncodeToString(id)
}
