package cluster

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/config"
	"kelp/internal/keeper"
	"kelp/internal/lockfile"
	"kelp/internal/member"
	"kelp/internal/net/mesh"
	"kelp/internal/net/ports"
	"kelp/internal/net/quota"
	"kelp/internal/state"
	"kelp/internal/supervise"
)

// Unknown is the state of a cluster whose keeper cannot be asked.
const Unknown keeper.State = "unknown"

// Status is what kelp status and kelp list report.
type Status struct {
	Name  string       `json:"name"`
	State keeper.State `json:"state"`
	// Joined is set for a node of a cluster that began elsewhere, and Member for
	// a running node of a cluster that can have several.
	Joined *state.Joined  `json:"joined,omitempty"`
	Member *member.Member `json:"member,omitempty"`
	// Siblings are the states of the further nodes on this host, by name.
	Siblings       map[string]keeper.State `json:"siblings,omitempty"`
	Created        time.Time               `json:"created,omitzero"`
	Kubernetes     string                  `json:"kubernetes,omitempty"`
	APIServer      string                  `json:"apiServer,omitempty"`
	Context        string                  `json:"context"`
	Folder         string                  `json:"folder"`
	PodCIDRs       []string                `json:"podCIDRs,omitempty"`
	ServiceCIDRs   []string                `json:"serviceCIDRs,omitempty"`
	NetworkDriver  string                  `json:"networkDriver,omitempty"`
	Snapshotter    string                  `json:"snapshotter,omitempty"`
	SubordinateIDs uint32                  `json:"subordinateIDs"`
	IDBlocks       *IDBlocks               `json:"idBlocks,omitempty"`
	Cgroups        *keeper.Cgroups         `json:"cgroups,omitempty"`
	Service        string                  `json:"service,omitempty"`
	Mounts         []config.Mount          `json:"mounts,omitempty"`
	Components     []supervise.Status      `json:"components,omitempty"`
	Ports          []ports.Result          `json:"ports,omitempty"`
	Flows          quota.Usage             `json:"flows,omitzero"`
	Peers          []mesh.Peer             `json:"peers,omitempty"`
	// Notes say what the host costs, or why the state is unknown.
	Notes []string `json:"notes,omitempty"`
}

// Inspect returns the status of a cluster that exists.
func Inspect(ctx context.Context, c state.Cluster) (Status, error) {
	s, err := inspectNode(ctx, c)
	if err != nil {
		return s, err
	}
	for _, sibling := range c.Siblings() {
		other, _ := inspectNode(ctx, sibling)
		s.Siblings[sibling.Name] = other.State
	}
	return s, nil
}

// inspectNode is Inspect, but leaves Siblings empty.
func inspectNode(ctx context.Context, c state.Cluster) (Status, error) {
	s := Status{Name: c.Name, State: Unknown, Context: c.Context(), Folder: c.Dir(), Siblings: map[string]keeper.State{}}
	record, err := load(c)
	if err != nil {
		return s, err
	}
	s.Created, s.APIServer, s.Mounts = record.Created, record.Server(), record.Config.Mounts
	s.Snapshotter, s.SubordinateIDs = record.Node.Snapshotter, record.Node.IDs.UIDs.Size()-1
	if s.Joined = record.Joined; record.Worker() {
		s.APIServer, s.Context = "", ""
	}
	if HasService(c) {
		s.Service = ServiceName(c)
	}
	for _, family := range record.Addresses.Families() {
		s.PodCIDRs, s.ServiceCIDRs = append(s.PodCIDRs, family.Pods.String()), append(s.ServiceCIDRs, family.Services.String())
	}

	ctx, cancel := context.WithTimeoutCause(ctx, answerTime, errors.New("the cluster's keeper does not answer; kelp down ends it"))
	defer cancel()
	switch live, err := client(c).Status(ctx); {
	case err == nil:
		s.State, s.Kubernetes, s.Mounts = live.State, live.Kubernetes, live.Config.Mounts
		record.Config, s.Cgroups = live.Config, live.Cgroups
		s.NetworkDriver, s.Components, s.Ports, s.Notes = live.NetworkDriver, live.Components, live.Ports, live.Notes
		s.Flows, s.Peers, s.Member = live.Flows, live.Peers, live.Member
	case !errors.Is(err, keeper.ErrAbsent):
		s.Notes = []string{err.Error()}
	case !lockfile.Held(c.Node().Lock()):
		s.State = keeper.Stopped
	default:
		if err := elsewhere(c); err != nil {
			s.Notes = []string{err.Error()}
		} else {
			s.State = keeper.Starting
		}
	}
	s.Notes = append(s.Notes, fullDiskNotes(c)...)
	if s.IDBlocks, err = countBlocks(c, record.Node.IDs, record.Config.UserNamespaces); err != nil {
		s.Notes = append(s.Notes, err.Error())
	}
	return s, nil
}

// List returns the status of every cluster. One that cannot be read says why in
// its notes.
func List(ctx context.Context, home state.Home) ([]Status, error) {
	clusters, err := home.Clusters()
	list := []Status{}
	siblingsOf := map[string]map[string]keeper.State{}
	for _, c := range clusters {
		s, err := inspectNode(ctx, c)
		if err != nil {
			s.Notes = []string{err.Error()}
		}
		list, siblingsOf[s.Name] = append(list, s), s.Siblings
	}
	for _, s := range list {
		if s.Joined != nil && siblingsOf[s.Joined.Parent] != nil {
			siblingsOf[s.Joined.Parent][s.Name] = s.State
		}
	}
	return list, err
}

// liveStatus asks the keeper of a cluster that must be running.
func liveStatus(ctx context.Context, c state.Cluster) (keeper.Status, error) {
	status, err := client(c).Status(ctx)
	if errors.Is(err, keeper.ErrAbsent) {
		err = notRunning(c)
	}
	return status, err
}

func notRunning(c state.Cluster) error {
	if _, err := load(c); err != nil {
		return err
	}
	if err := elsewhere(c); err != nil && lockfile.Held(c.Node().Lock()) {
		return err
	}
	return fmt.Errorf("cluster %q is not running; start it with %s", c.Name, Command(c, "up"))
}

// fullDiskNotes explains a cluster whose disk is so full that pods are evicted.
func fullDiskNotes(c state.Cluster) []string {
	const evictBelow = 256 << 20
	var disk unix.Statfs_t
	if unix.Statfs(c.Dir(), &disk) != nil || disk.Blocks == 0 || disk.Bavail*uint64(disk.Frsize) >= evictBelow {
		return nil
	}
	return []string{fmt.Sprintf("the disk of %s is full, with %d MiB free, so pods are evicted and etcd may refuse writes; free some space, and the cluster recovers by itself",
		c.Home, disk.Bavail*uint64(disk.Frsize)>>20)}
}
