package cluster

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"kelp/internal/contract/member"
	"kelp/internal/contract/pki"
	"kelp/internal/host/join"
	"kelp/internal/host/keeper"
	"kelp/internal/host/state"
	"kelp/internal/sys/atomicfile"
)

// Hosts that share a state folder see each other's records. So a cluster can start on
// any of them, and each can find it there and use its credentials.

// HomeCluster returns the cluster that a worker has joined, if that is in the same state folder.
func HomeCluster(worker state.Cluster) (state.Cluster, bool) {
	r, _ := worker.Load()
	if !r.Role().IsWorker() || r.Role().IsSibling() || r.Role().IsMixed() {
		return worker, false
	}
	all, _ := worker.Home.Clusters()
	known, _ := worker.Node().Peers().Load()
	for _, c := range all {
		first, _ := c.Load()
		if first == nil || first.Role().HasJoined() || !pki.SameCluster(first.Authority(), r.Authority()) {
			continue
		}
		// A restored copy has the same authority, but a key of its own.
		if key, err := c.Node().Key(); err == nil && slices.ContainsFunc(known, func(m member.Member) bool { return m.MeshKey == key.Public() }) {
			return c, true
		}
	}
	return worker, false
}

// homeWorkers lists the workers that have joined c, and have their folders beside its own.
func homeWorkers(c state.Cluster) []state.Cluster {
	all, _ := c.Home.Clusters()
	return slices.DeleteFunc(all, func(worker state.Cluster) bool {
		joined, ok := HomeCluster(worker)
		return !ok || joined != c
	})
}

// DefaultToStart is for a kelp up that has no name, and gives an address. On the host of a
// worker whose cluster is stopped, that means the cluster: the worker could not start.
func DefaultToStart(c state.Cluster) state.Cluster {
	if joined, ok := HomeCluster(c); ok && joined.Name == DefaultName && !joined.Node().Locked() && !c.Node().Locked() {
		return joined
	}
	return c
}

// runsElsewhere reports whether another host runs the cluster, and offers its API. r may be nil.
func runsElsewhere(c state.Cluster, r *state.Record) bool {
	// The host may only have changed its name.
	return r != nil && r.Advertised.IsValid() && c.Node().Locked() && keeper.OtherHost(c.Node()) != "" && !hostHas(r.Advertised.Addr())
}

// RunsElsewhere reports whether this host reaches the cluster only at its advertised address.
func RunsElsewhere(c state.Cluster) bool {
	r, _ := c.Load()
	return runsElsewhere(c, r)
}

// AdvertisedKubeconfig is Kubeconfig for other hosts.
func AdvertisedKubeconfig(c state.Cluster) ([]byte, error) {
	data, err := Kubeconfig(c)
	if err != nil {
		return nil, err
	}
	r, err := load(c)
	if err != nil {
		return nil, err
	} else if !r.Advertised.IsValid() {
		return nil, errNotAdvertised(c)
	}
	return bytes.ReplaceAll(data, []byte(r.Server()), []byte("https://"+r.Advertised.String())), nil
}

// WriteAdvertisedKubeconfig keeps AdvertisedKubeconfig in a file, and returns its path.
func WriteAdvertisedKubeconfig(c state.Cluster) (string, error) {
	path := c.Kubeconfig() + "-advertised"
	data, err := AdvertisedKubeconfig(c)
	if had, _ := os.ReadFile(path); err == nil && !bytes.Equal(had, data) {
		err = atomicfile.Write(path, data, 0o600)
	}
	return path, err
}

// ownTokenLife is enough for one join. The token is never shown.
const ownTokenLife = 10 * time.Minute

// InviteSelf gets a worker's token from a running cluster in this state folder.
func InviteSelf(ctx context.Context, c state.Cluster) (*Joining, error) {
	r, err := load(c)
	if err != nil {
		return nil, err
	}
	if !runsElsewhere(c, r) {
		token, err := CreateToken(ctx, c, ownTokenLife, false)
		return &Joining{Token: token}, err
	}
	a, err := adminAt(c, r.Advertised)
	if err != nil {
		return nil, err
	}
	token, err := a.CreateToken(ctx, r.Advertised, ownTokenLife, false)
	if err != nil {
		return nil, fmt.Errorf("ask cluster %q on the host %s for a token: %w", c.Name, keeper.OtherHost(c.Node()), err)
	}
	return &Joining{Token: token}, nil
}

// followCluster returns what a stopped worker needs to join its cluster again, if that has
// moved since the worker last ran. Otherwise it returns nil.
func followCluster(ctx context.Context, worker state.Cluster, p Progress) (*Joining, error) {
	c, ok := HomeCluster(worker)
	if !ok || worker.Node().Locked() {
		return nil, nil
	}
	r, _ := c.Load()
	known, _ := worker.Node().Peers().Load()
	switch {
	case !c.Node().Locked():
		p.Note(fmt.Sprintf("this starts the worker %s, but its cluster is stopped; to start the cluster on this host instead, run kelp --name %s up", worker.Name, c.Name))
	case r != nil && r.Advertised.IsValid() && !slices.Contains(join.Servers(known), r.Advertised):
		return InviteSelf(ctx, c)
	}
	return nil, nil
}

// isLeftBehind reports whether a worker is stopped, and last knew its cluster at other addresses than the present one.
func isLeftBehind(worker state.Cluster, present netip.Addr) bool {
	known, err := worker.Node().Peers().Load()
	isPresent := func(server netip.AddrPort) bool { return server.Addr() == present }
	return err == nil && !worker.Node().Locked() && !slices.ContainsFunc(join.Servers(known), isPresent)
}

// dropLostWorkers removes the Nodes of the workers in this state folder that a move of the
// cluster has left behind. They keep their data, and their next start joins again.
func dropLostWorkers(ctx context.Context, c state.Cluster, p Progress) {
	now, _ := c.Load()
	if now == nil || !now.Advertised.IsValid() {
		return
	}
	lost := slices.DeleteFunc(homeWorkers(c), func(worker state.Cluster) bool { return !isLeftBehind(worker, now.Advertised.Addr()) })
	if len(lost) == 0 {
		return
	}
	ctx, cancel := context.WithTimeoutCause(ctx, leaveTime, errNoAnswer)
	defer cancel()
	a, err := adminAt(c, netip.AddrPortFrom(loopback, now.APIPort))
	var members []member.Member
	if err == nil {
		members, err = a.Members(ctx)
	}
	var names []string
	for _, worker := range lost {
		key, _ := worker.Node().Key()
		if err == nil && slices.ContainsFunc(members, func(m member.Member) bool { return m.Name == worker.Name && m.MeshKey == key.Public() }) {
			err = a.DeleteNode(ctx, worker.Name)
			names = append(names, worker.Name)
		}
	}
	if err != nil {
		p.Note(fmt.Sprintf("the stopped workers' Nodes could not be removed: %v; kubectl delete node removes one", err))
	} else if len(names) > 0 {
		p.Note(fmt.Sprintf("the cluster has moved, so the Nodes of these stopped workers are removed: %s; kelp join on a worker's host brings it back with its data", strings.Join(names, ", ")))
	}
}

// orphanFile is in the folder of a worker whose cluster is deleted, and names that cluster.
func orphanFile(worker state.Cluster) string { return filepath.Join(worker.Dir(), "deleted-cluster") }

// WorkersToDelete lists the joined workers whose folders go with c, and those that an earlier delete of that name had to leave.
func WorkersToDelete(c state.Cluster) (workers []state.Cluster) {
	r, _ := c.Load()
	// With another control-plane node, the cluster may go on.
	if members, _ := c.Node().Peers().Load(); len(members) > 0 && !(&membership{members: members}).hasOtherControlPlane(c.NodeName(r)) {
		workers = homeWorkers(c)
	}
	all, _ := c.Home.Clusters()
	for _, worker := range all {
		if name, _ := os.ReadFile(orphanFile(worker)); string(name) == c.Name && !slices.Contains(workers, worker) {
			workers = append(workers, worker)
		}
	}
	return workers
}

// discardWorkers deletes the folders of the workers of a cluster that is to end. One that
// runs on another host cannot be stopped from here, and is left to the next delete.
func discardWorkers(ctx context.Context, c state.Cluster, p Progress) error {
	workers := WorkersToDelete(c)
	for _, worker := range workers {
		if err := atomicfile.Write(orphanFile(worker), []byte(c.Name), 0o600); err != nil {
			return err
		}
	}
	for _, worker := range workers {
		if worker.Node().Locked() {
			p.Note(fmt.Sprintf("the worker %s still runs, so its folder stays; run kelp delete --name %[1]s on its host, or this command again once it has ended", worker.Name))
		} else if _, err := UninstallService(ctx, worker, p); err != nil { // It would make a new cluster at the next boot.
			return err
		} else if err := discard(ctx, worker, p); err != nil {
			return err
		}
	}
	return nil
}
