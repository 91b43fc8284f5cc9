package keeper

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"kelp/internal/contract/config"
	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/contract/ports"
	"kelp/internal/host/net/mesh"
	"kelp/internal/host/net/quota"
	"kelp/internal/host/net/refusal"
	"kelp/internal/sys/health"
	"kelp/internal/sys/supervise"
	"kelp/internal/sys/version"
)

// The processes outside the node's supervisor. Each has a log of its name.
const (
	Keeper = "keeper"
	Agent  = "agent"
	Init   = nodefs.Init
)

// State is where a cluster is in its life.
type State string

// The states of a cluster.
const (
	Starting State = "starting"
	Running  State = "running"
	// Degraded means that the node was up, and has a problem now.
	Degraded State = "degraded"
	Stopping State = "stopping"
	Stopped  State = "stopped"
)

// Status is a keeper's view of its node.
type Status struct {
	State State `json:"state"`
	// Version is that of the kelp that runs it.
	Version       string             `json:"version"`
	Kubernetes    string             `json:"kubernetes"`
	Config        config.Config      `json:"config"`
	Member        *member.Member     `json:"member,omitempty"`
	Components    []supervise.Status `json:"components"`
	NetworkDriver string             `json:"networkDriver"`
	Cgroups       *Cgroups           `json:"cgroups"`
	Kernel        plan.Kernel        `json:"kernel,omitzero"`
	Ports         []ports.Result     `json:"ports"`
	Flows         quota.Usage        `json:"flows,omitzero"`
	Refusals      []refusal.Count    `json:"refusals,omitempty"`
	Peers         []mesh.Peer        `json:"peers,omitempty"`
	Notes         []string           `json:"notes"`
	// Revision numbers the settings in force. It is 0 if the keeper cannot change them.
	Revision int `json:"revision,omitempty"`
	// Health is set only if it was asked for, and not by every keeper.
	Health *health.Report `json:"health,omitempty"`
}

// Cgroups is the node's share of the host's cgroups.
type Cgroups struct {
	// Controllers is empty on a node without cgroups.
	Controllers []string `json:"controllers"`
	// Path is the cgroup on the host that holds the whole cluster.
	Path string `json:"path,omitempty"`
}

// update changes what the status is made of, and wakes its watchers.
func (k *keeper) update(change func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	change()
	if !k.wasUp && k.allRunning() {
		k.wasUp = true
		k.log.Print("the cluster is up")
		// Settings are remembered only now, so that bad ones do not stick.
		k.launch.Record.Config = k.launch.Plan.Config
		if err := k.launch.Cluster.Save(&k.launch.Record); err != nil {
			k.end(err)
			k.stopping = true
		}
	}
	close(k.changed)
	k.changed = make(chan struct{})
}

func (k *keeper) allRunning() bool {
	return len(k.outside) > 0 && len(k.inside) > 0 &&
		!slices.ContainsFunc(slices.Concat(k.outside, k.inside), func(s supervise.Status) bool { return s.State != supervise.Running })
}

// snapshot returns the status, and a channel that is closed when it changes.
// The PIDs of the node's components are the node's own.
func (k *keeper) snapshot() (Status, <-chan struct{}) {
	k.mu.Lock()
	defer k.mu.Unlock()
	s := Status{
		Version: version.Kelp, Kubernetes: version.Kubernetes,
		Config: k.launch.Plan.Config.WithLive(k.settings.Config), Revision: k.settings.Revision,
		Member: k.launch.Plan.Member, Notes: slices.Concat(k.launch.Notes, k.settingsNotes()),
		Cgroups:    &Cgroups{Controllers: append([]string{}, k.launch.Plan.Cgroups...), Path: string(k.launch.Cgroup)},
		Kernel:     k.launch.Plan.Kernel,
		Components: slices.Concat([]supervise.Status{{Name: Keeper, State: supervise.Running, PID: os.Getpid()}}, k.outside),
	}
	if k.box != nil {
		s.Components = slices.Concat(s.Components, []supervise.Status{{Name: Init, State: supervise.Running, PID: k.box.PID()}}, k.inside)
	}
	if k.link != nil {
		s.NetworkDriver, s.Notes = k.link.Driver(), slices.Concat(s.Notes, k.link.Notes())
	}
	switch {
	case k.stopping:
		s.State = Stopping
	case !k.wasUp:
		s.State = Starting
	case k.allRunning():
		s.State = Running
	default:
		s.State = Degraded
	}
	return s, k.changed
}

// fullStatus adds what costs time to find out. unmended is what mend has just returned.
func (k *keeper) fullStatus(withHealth bool, unmended error) Status {
	s, _ := k.snapshot()
	if i := slices.IndexFunc(s.Components, func(c supervise.Status) bool { return c.Name == Init }); i >= 0 {
		onHost := childPIDs(s.Components[i].PID)
		for i++; i < len(s.Components); i++ {
			s.Components[i].PID = onHost[s.Components[i].PID]
		}
	}
	var found health.Report
	var asking sync.WaitGroup
	if s.State == Starting || s.State == Stopping {
		found = health.Problem("it is %s", s.State)
		for _, c := range s.Components {
			if s.State == Starting && c.Note != "" {
				found.Add(checkLife(c))
			}
		}
	} else if withHealth {
		found = k.checkFolder(unmended)
		checks := k.checks(s)
		asking.Go(func() { found.Add(health.Run(context.Background(), partTime, checks...)) })
	}
	err := k.askNetwork(&s)
	asking.Wait()
	// The checks have named a process that is not there to answer.
	if err != nil && !slices.ContainsFunc(s.Components, networkDown) {
		found.Add(health.Problem("%v", err))
	}
	if withHealth {
		s.Health = &found
	}
	return s
}

func networkDown(c supervise.Status) bool {
	return (c.Name == Agent || c.Name == "mesh") && (c.State != supervise.Running || suspended(c.PID))
}

func (k *keeper) askNetwork(s *Status) error {
	k.mu.Lock()
	link := k.link
	k.mu.Unlock()
	if link == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), health.CheckTime)
	defer cancel()
	network, err := link.Status(ctx)
	s.Ports, s.Flows, s.Refusals, s.Peers = network.Ports, network.Flows, network.Refusals, network.Peers
	return err
}

// childPIDs maps the PIDs of init's children in the node to those on the host.
func childPIDs(init int) map[int]int {
	pids := map[int]int{}
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		status, _ := os.ReadFile("/proc/" + entry.Name() + "/status")
		if !strings.Contains(string(status), fmt.Sprintf("\nPPid:\t%d\n", init)) {
			continue
		}
		_, rest, _ := strings.Cut(string(status), "\nNSpid:")
		var outer, inner int
		if _, err := fmt.Sscan(rest, &outer, &inner); err == nil {
			pids[inner] = pid
		}
	}
	return pids
}
