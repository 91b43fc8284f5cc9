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

	"kelp/internal/config"
	"kelp/internal/state"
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

// siblingsAtOnce keeps a small host responsive while many nodes start.
const siblingsAtOnce = 4

// startSiblings joins the further nodes of a cluster that runs with cfg. It adds
// those that it starts to s, even if it fails.
func (s *Started) startSiblings(ctx context.Context, c state.Cluster, cfg config.Config, p Progress) error {
	wanted, err := siblingNames(c, cfg.Nodes)
	for _, spare := range c.Siblings() {
		if !slices.Contains(wanted, spare) {
			p.Note(fmt.Sprintf("the node %s is one more than the setting nodes asks for, and is left as it is; %s removes it", spare.Name, Command(spare, "delete")))
		}
	}
	if err != nil || len(wanted) == 0 {
		return err
	}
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

	// These are the first node's alone.
	cfg.Nodes, cfg.AdvertiseAddress, cfg.MeshPort, cfg.APIServer.Port = 0, netip.Addr{}, 0, 0
	o := UpOptions{Settings: Settings{File: &cfg, Join: &Joining{Token: token, parent: c.Name}}}
	var mu sync.Mutex
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(siblingsAtOnce)
	for _, sibling := range wanted {
		group.Go(func() error {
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

// quiet shows no steps.
type quiet struct{ Progress }

func (quiet) Step(string) func() { return func() {} }

// unrepeated gives each note once, since the nodes of a host have the same ones.
type unrepeated struct {
	Progress
	said sync.Map
}

func (u *unrepeated) Note(text string) {
	if _, said := u.said.LoadOrStore(text, nil); !said {
		u.Progress.Note(text)
	}
}
