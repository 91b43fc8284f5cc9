package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"kelp/internal/contract/config"
	"kelp/internal/contract/member"
	"kelp/internal/contract/pki"
	"kelp/internal/contract/plan"
	"kelp/internal/contract/ports"
	"kelp/internal/host/keeper"
	"kelp/internal/host/net/mesh"
	"kelp/internal/host/net/quota"
	"kelp/internal/host/net/refusal"
	"kelp/internal/host/state"
	"kelp/internal/sys/health"
	"kelp/internal/sys/supervise"
)

// Unknown is the state of a cluster whose keeper cannot be asked.
const Unknown keeper.State = "unknown"

// Status is what kelp status and kelp list report.
type Status struct {
	Name  string       `json:"name"`
	State keeper.State `json:"state"`
	// ID is the cluster's, on each of its nodes and in each restored copy.
	ID string `json:"id,omitempty"`
	// Healthy is set if there are no Problems, here or on a further node on this
	// host. Not running is one.
	Healthy  bool     `json:"healthy"`
	Problems []string `json:"problems"`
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
	Registry       string                  `json:"registry,omitempty"`
	Snapshots      SnapshotStatus          `json:"snapshots,omitzero"`
	Folder         string                  `json:"folder"`
	PodCIDRs       []string                `json:"podCIDRs,omitempty"`
	ServiceCIDRs   []string                `json:"serviceCIDRs,omitempty"`
	NetworkDriver  string                  `json:"networkDriver,omitempty"`
	Snapshotter    string                  `json:"snapshotter,omitempty"`
	SubordinateIDs uint32                  `json:"subordinateIDs"`
	IDBlocks       *IDBlocks               `json:"idBlocks,omitempty"`
	Cgroups        *keeper.Cgroups         `json:"cgroups,omitempty"`
	Kernel         plan.Kernel             `json:"kernel,omitzero"`
	Service        string                  `json:"service,omitempty"`
	Mounts         []config.Mount          `json:"mounts,omitempty"`
	Components     []supervise.Status      `json:"components,omitempty"`
	Ports          []ports.Result          `json:"ports,omitempty"`
	Flows          quota.Usage             `json:"flows,omitzero"`
	Refusals       []refusal.Count         `json:"refusals,omitempty"`
	Peers          []mesh.Peer             `json:"peers,omitempty"`
	// Notes say what the host costs, or why the state is unknown, and end with the
	// Warnings, which are what the parts said just now.
	Notes    []string `json:"notes,omitempty"`
	Warnings []string `json:"-"`
}

func (s *Status) add(r health.Report) {
	s.Problems, s.Warnings = append(s.Problems, r.Problems...), append(s.Warnings, r.Warnings...)
	s.Notes, s.Healthy = append(s.Notes, r.Warnings...), len(s.Problems) == 0
}

// addUnknown says why the state is unknown.
func (s *Status) addUnknown(err error) {
	s.Notes = append(s.Notes, err.Error())
	s.add(health.Problem("%v", err))
}

// addSibling takes in the status of a further node on this host.
func (s *Status) addSibling(other Status) {
	s.Siblings[other.Name] = other.State
	for _, problem := range other.Problems {
		// The nodes of a host share its disk and its routes.
		if s.State != keeper.Stopped && !slices.Contains(s.Problems, problem) {
			s.add(health.Problem("node %s: %s", other.Name, problem))
		}
	}
}

// Inspect returns the status of a cluster that exists.
func Inspect(ctx context.Context, c state.Cluster) (Status, error) {
	if _, err := load(c); err != nil {
		return inspectNode(ctx, c)
	}
	siblings, unknown := c.Siblings()
	nodes := inspectAll(ctx, append([]state.Cluster{c}, siblings...))
	if unknown != nil {
		nodes[0].add(health.Warning("%v", unknown))
	}
	for _, sibling := range nodes[1:] {
		nodes[0].addSibling(sibling)
	}
	return nodes[0], nil
}

// inspectAll asks the nodes at once, so that one that hangs delays no other.
func inspectAll(ctx context.Context, nodes []state.Cluster) []Status {
	list := make([]Status, len(nodes))
	var all sync.WaitGroup
	for i, c := range nodes {
		all.Go(func() {
			var err error
			if list[i], err = inspectNode(ctx, c); err != nil {
				list[i].addUnknown(err)
			}
		})
	}
	all.Wait()
	return list
}

// inspectNode is Inspect, but leaves Siblings empty.
func inspectNode(ctx context.Context, c state.Cluster) (Status, error) {
	s := Status{Name: c.Name, State: Unknown, Problems: []string{}, Context: c.Context(), Folder: c.Dir(), Siblings: map[string]keeper.State{}}
	record, err := load(c)
	if err != nil {
		return s, err
	}
	s.ID = pki.ClusterID(record.Authority())
	s.Created, s.APIServer, s.Mounts = record.Created, record.Server(), record.Config.Mounts
	s.Snapshotter, s.SubordinateIDs = record.Node.Snapshotter, record.Node.IDs.UIDs.Size()-1
	if s.Joined = record.Joined; record.Role().IsWorker() {
		s.APIServer, s.Context = "", ""
	}
	if record.Config.Registry.Enabled {
		s.Registry = record.Config.Registry.Host()
	}
	if HasService(c) {
		s.Service = ServiceName(c)
	}
	for _, family := range record.Addresses.Families() {
		s.PodCIDRs, s.ServiceCIDRs = append(s.PodCIDRs, family.Pods.String()), append(s.ServiceCIDRs, family.Services.String())
	}

	switch live, err := askNode(ctx, c); {
	case err == nil:
		s.State, s.Kubernetes, s.Mounts = live.State, live.Kubernetes, live.Config.Mounts
		record.Config, s.Cgroups, s.Kernel = live.Config, live.Cgroups, live.Kernel
		s.NetworkDriver, s.Components, s.Ports, s.Notes = live.NetworkDriver, live.Components, live.Ports, live.Notes
		s.Flows, s.Refusals, s.Peers, s.Member = live.Flows, live.Refusals, live.Peers, live.Member
		s.add(*live.Health)
	case !errors.Is(err, keeper.ErrAbsent):
		s.addUnknown(err)
	case !c.Node().Locked():
		s.State = keeper.Stopped
		s.add(health.Problem("it is stopped; %s starts it", Command(c, "up")))
		s.add(checkDisk(c))
		s.add(checkRoutes(record))
	default:
		if err := elsewhere(c); err != nil {
			s.addUnknown(err)
		} else {
			s.State = keeper.Starting
			s.add(health.Problem("it is %s", s.State))
		}
	}
	var failed health.Report
	s.Snapshots, failed = inspectSnapshots(c, record)
	s.add(failed)
	if s.IDBlocks, err = countBlocks(c, record.Node.IDs, record.Config.UserNamespaces); err != nil {
		s.Notes = append(s.Notes, err.Error())
	}
	return s, nil
}

// List returns the status of every cluster. One that cannot be read says why in
// its notes.
func List(ctx context.Context, home state.Home) ([]Status, error) {
	clusters, err := home.Clusters()
	list := inspectAll(ctx, clusters)
	for _, s := range list {
		if i := slices.IndexFunc(list, func(first Status) bool { return s.Joined != nil && first.Name == s.Joined.Parent }); i >= 0 {
			list[i].addSibling(s)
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
	if err := elsewhere(c); err != nil && c.Node().Locked() {
		return err
	}
	return fmt.Errorf("cluster %q is not running; start it with %s", c.Name, Command(c, "up"))
}
