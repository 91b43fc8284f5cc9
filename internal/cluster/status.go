package cluster

import (
	"context"
	"errors"
	"fmt"
	"time"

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
	s := Status{Name: c.Name, State: Unknown, Context: c.Context(), Folder: c.Dir()}
	record, err := load(c)
	if err != nil {
		return s, err
	}
	s.Created, s.APIServer, s.Mounts = record.Created, record.Server(), record.Config.Mounts
	s.Snapshotter, s.SubordinateIDs = record.Node.Snapshotter, record.Node.IDs.UIDs.Size()-1
	if s.Joined = record.Joined; record.Worker() {
		s.APIServer, s.Context = "", ""
	}
	s.Siblings = map[string]keeper.State{}
	for _, sibling := range c.Siblings() {
		other, _ := Inspect(ctx, sibling)
		s.Siblings[sibling.Name] = other.State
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
	case elsewhere(c) != nil:
		s.Notes = []string{elsewhere(c).Error()}
	default:
		s.State = keeper.Starting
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
	for _, c := range clusters {
		s, err := Inspect(ctx, c)
		if err != nil {
			s.Notes = []string{err.Error()}
		}
		list = append(list, s)
	}
	return list, err
}

func notRunning(c state.Cluster) error {
	if _, err := load(c); err != nil {
		return err
	}
	if lockfile.Held(c.Node().Lock()) && elsewhere(c) != nil {
		return elsewhere(c)
	}
	return fmt.Errorf("cluster %q is not running; start it with %s", c.Name, Command(c, "up"))
}
