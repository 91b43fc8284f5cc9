package cluster

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"kelp/internal/contract/config"
	"kelp/internal/host/state"
)

// siblingNames are the nodes after the first of a cluster with this many.
func siblingNames(c state.Cluster, nodes int) ([]state.Cluster, error) {
	var siblings []state.Cluster
	for i := 2; i <= nodes; i++ {
		sibling, err := c.Home.Cluster(fmt.Sprintf("%s-%d", c.Name, i))
		if err != nil {
			return nil, fmt.Errorf("nodes: the cluster's name is too long to name them after it: %w", err)
		}
		siblings = append(siblings, sibling)
	}
	return siblings, nil
}

// nodeNameOf is the name of a folder's Node, which differs from its own after a restore.
func nodeNameOf(c state.Cluster) string {
	r, _ := c.Load()
	return c.NodeName(r)
}

// siblingsOf lists c's further nodes, and tells of each folder that may be one.
func siblingsOf(c state.Cluster, p Progress) []state.Cluster {
	siblings, unknown := c.Siblings()
	if unknown != nil {
		p.Note(unknown.Error())
	}
	return siblings
}

// checkSiblingNames refuses nodes whose names are too long, or are taken by other clusters.
func checkSiblingNames(c state.Cluster, nodes int) error {
	wanted, err := siblingNames(c, nodes)
	for _, sibling := range wanted {
		if r, _ := sibling.Load(); r != nil && r.Parent() != c.Name {
			return fmt.Errorf("nodes: a node of cluster %q would be called %q, but you have a %s of that name; use another --name", c.Name, sibling.Name, r.Noun())
		}
	}
	return err
}

// checkParent keeps a command that asks for a cluster from getting another
// cluster's node of that name.
func checkParent(c state.Cluster, r *state.Record, j *Joining) error {
	if !r.Role().IsSibling() || j != nil && j.parent == r.Parent() {
		return nil
	}
	return fmt.Errorf("%q is no cluster, but a node of the cluster %q, and %s starts it; for a cluster of your own, use another --name",
		c.Name, r.Parent(), Command(state.Cluster{Home: c.Home, Name: r.Parent()}, "up"))
}

// deleteNodeCommand spells the command that deletes one of c's further nodes.
func deleteNodeCommand(c state.Cluster, node string) string { return Command(c, "delete --node "+node) }

// siblingsAtOnce keeps a small host responsive while many nodes start.
const siblingsAtOnce = 4

// startSiblings joins the further nodes of the cluster that first runs. It adds
// those that it starts to s, even if it fails.
func (s *Started) startSiblings(ctx context.Context, first runningNode, p Progress) error {
	c, cfg := first.cluster, first.config
	if err := placeWaiting(ctx, c); err != nil {
		return err
	}
	wanted, err := siblingNames(c, cfg.Nodes.Count)
	for _, spare := range siblingsOf(c, p) {
		if !slices.Contains(wanted, spare) {
			p.Note(fmt.Sprintf("the node %s is one more than the setting nodes asks for, and is left as it is; %s removes it", spare.Name, deleteNodeCommand(c, spare.Name)))
		}
	}
	if err != nil || len(wanted) == 0 {
		return err
	}
	ctx, cancel := first.whileRunning(ctx)
	defer cancel()
	done := p.Step("Starting the other nodes")
	token, err := CreateToken(ctx, c, time.Hour, false)
	if err != nil {
		return err
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
		defer cancel()
		_ = RevokeToken(ctx, c, token.ID()) // It was never shown, and expires.
	}()

	var mu sync.Mutex
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(siblingsAtOnce)
	patient := !s.WasRunning
	for i, sibling := range wanted {
		own := siblingConfig(cfg, i+1)
		o := UpOptions{Settings: Settings{File: &own}, Join: &Joining{Token: token, parent: c.Name}, patient: patient}
		group.Go(func() error {
			if err := o.Join.StopIfCutOff(ctx, sibling, p); err != nil {
				return fmt.Errorf("node %s: %w", sibling.Name, err)
			}
			n, err := upNode(ctx, sibling, o, quiet{p})
			if err != nil {
				return fmt.Errorf("node %s: %w", sibling.Name, err)
			}
			mu.Lock()
			defer mu.Unlock()
			s.add(n)
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	done()
	return nil
}

// siblingConfig is the first node's, without what is that node's alone.
func siblingConfig(cfg config.Config, index int) config.Config {
	cfg.NodeSettings = cfg.SettingsOf(index)
	cfg.Nodes, cfg.AdvertiseAddress, cfg.MeshPort, cfg.APIServer.Port = config.Nodes{}, netip.Addr{}, 0, 0
	return cfg
}

// atOnce does the same to all of a cluster's further nodes.
func atOnce(siblings []state.Cluster, do func(state.Cluster) error) error {
	errs := make([]error, len(siblings))
	var all sync.WaitGroup
	for i, sibling := range siblings {
		all.Go(func() { errs[i] = do(sibling) })
	}
	all.Wait()
	return errors.Join(errs...)
}
