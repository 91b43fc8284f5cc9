package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/pki"
	"kelp/internal/contract/rotation"
	"kelp/internal/host/keeper"
	"kelp/internal/host/state"
)

// A Rotation replaces a cluster's keys. It stores nothing itself: each node knows
// how far it has come, so any control-plane host can finish what another began.
type Rotation struct {
	c state.Cluster
	// nodes has the control-plane nodes first, in the same order on every host. So
	// of two rotations that begin at once, the first node lets only one go on.
	nodes []rotatingNode
	// from and to are those of rotation.Progress. They and keys are empty until one has begun.
	from, to string
	keys     pki.Files
}

type rotatingNode struct {
	member.Member
	// peer is nil for the node that runs the command.
	peer   *member.Member
	status keeper.KeyStatus
}

func (n rotatingNode) hasControlPlane() bool { return n.peer == nil || n.ControlPlane() }

// PlanRotation changes nothing. It fails, and names them, if any nodes could not take part.
func PlanRotation(ctx context.Context, c state.Cluster) (*Rotation, error) {
	r := &Rotation{c: c}
	if _, _, err := admin(ctx, c); err != nil {
		return nil, err
	}
	return r, r.survey(ctx)
}

// Nodes names the nodes.
func (r *Rotation) Nodes() (names []string) {
	for _, n := range r.nodes {
		names = append(names, n.Name)
	}
	return names
}

// HasBegun reports whether an earlier command has left the rotation unfinished.
func (r *Rotation) HasBegun() bool { return r.to != "" }

var stageNames = map[rotation.Stage]string{
	rotation.Trust:   "Trusting the new keys",
	rotation.Sign:    "Switching to the new keys",
	rotation.Refresh: "Renewing Secrets and pods",
	rotation.Drop:    "Dropping the old keys",
	rotation.Done:    "Finishing",
}

// Run takes every node through every stage, one node at a time.
func (r *Rotation) Run(ctx context.Context, p Progress) error {
	p = &unrepeated{Progress: p}
	for {
		// Nodes may have come or gone.
		if err := r.survey(ctx); err != nil {
			return r.unfinished(err)
		}
		if !r.HasBegun() {
			if err := r.makeKeys(); err != nil {
				return err
			}
		}
		stage := rotation.Done
		for _, n := range r.nodes {
			stage = min(stage, r.finished(n)+1)
		}
		nodes := slices.Clone(r.nodes)
		if stage == rotation.Done {
			slices.Reverse(nodes) // A control-plane node must be the last to know of the rotation.
		}
		for _, n := range nodes {
			if err := r.advance(ctx, n, stage, p); err != nil {
				return r.unfinished(err)
			}
		}
		if stage == rotation.Done {
			return nil
		}
	}
}

// finished is the last stage that n has finished. A worker that has joined under the new
// authority looks as if it had finished all, but its pods may have tokens of the old keys.
func (r *Rotation) finished(n rotatingNode) rotation.Stage {
	stage := n.status.Finished(r.to)
	if stage == rotation.Done && !n.hasControlPlane() && r.nodes[0].status.Finished(r.to) < rotation.Drop {
		return rotation.Sign
	}
	return stage
}

func (r *Rotation) unfinished(cause error) error {
	if !r.HasBegun() {
		return cause
	}
	return fmt.Errorf("%w\nThe rotation is unfinished, and the old keys may still work; %s finishes it", cause, Command(r.c, "rotate"))
}

func (r *Rotation) makeKeys() error {
	data, err := os.OpenRoot(r.c.Node().Data())
	if err != nil {
		return err
	}
	defer data.Close()
	if r.keys, err = pki.NewKeys(data, time.Now()); err != nil {
		return fmt.Errorf("make the new keys: %w", err)
	}
	r.from, r.to = r.nodes[0].status.Authority, pki.Fingerprints(r.keys[nodefs.CACert])[0]
	return nil
}

func (r *Rotation) advance(ctx context.Context, n rotatingNode, stage rotation.Stage, p Progress) error {
	if r.finished(n) >= stage {
		return nil
	}
	order := keeper.Order{Stage: stage, From: r.from, To: r.to}
	if stage == rotation.Trust {
		if order.Keys = r.keys; !n.hasControlPlane() {
			order.Keys = pki.Files{nodefs.CACert: r.keys[nodefs.CACert]}
		}
	}
	done := p.Step(fmt.Sprintf("%s on %s", stageNames[stage], n.Name))
	status, err := client(r.c).Rotate(ctx, n.peer, order)
	if err != nil {
		return fmt.Errorf("node %s: %w", n.Name, err)
	}
	done()
	noteAll(p, status.Notes)
	return nil
}

// surveysAtOnce bounds the nodes that are being asked.
const surveysAtOnce = 32

// survey asks every node how far it has come. A node answers once it has finished its present stage.
func (r *Rotation) survey(ctx context.Context) error {
	// Until then, this node's API server may be away.
	if _, err := client(r.c).Rotate(ctx, nil, keeper.Order{}); err != nil {
		return fmt.Errorf("node %s: %w", r.c.Name, err)
	}
	if err := r.listNodes(ctx); err != nil {
		return fmt.Errorf("list the nodes: %w", err)
	}
	faults := make([]string, len(r.nodes))
	var asking errgroup.Group
	asking.SetLimit(surveysAtOnce)
	for i := range r.nodes {
		asking.Go(func() (err error) {
			n := &r.nodes[i]
			if n.status, err = client(r.c).Rotate(ctx, n.peer, keeper.Order{}); err != nil {
				faults[i] = fmt.Sprintf("\nnode %s: %v", n.Name, err)
			}
			return err
		})
	}
	if asking.Wait() != nil {
		return cmp.Or(context.Cause(ctx), fmt.Errorf("every node must take part, or the new keys would lock it out:%s\nStart such a node, or remove it with kubectl delete node", strings.Join(faults, "")))
	}
	for _, n := range r.nodes {
		if p := n.status.Rotation; p != nil && n.hasControlPlane() && !r.HasBegun() {
			r.from, r.to, r.keys = p.From, p.To, n.status.Keys
		}
	}
	return nil
}

// listPatience outlasts an election in etcd, or the restart of another node's member.
const listPatience = 30 * time.Second

func (r *Rotation) listNodes(ctx context.Context) error {
	record, err := load(r.c)
	if err != nil {
		return err
	}
	list := func() ([]member.Member, error) {
		a, _, err := admin(ctx, r.c)
		if err != nil {
			return nil, err
		}
		return a.Members(ctx)
	}
	members, err := list()
	for began := time.Now(); err != nil && ctx.Err() == nil && time.Since(began) < listPatience; members, err = list() {
		time.Sleep(askEvery)
	}
	if err != nil {
		return errors.Join(err, context.Cause(ctx))
	}
	own := rotatingNode{Member: member.Member{Name: r.c.NodeName(record)}}
	r.nodes = nil
	for _, m := range members {
		if m.Name == own.Name {
			own.Member = m
		} else {
			r.nodes = append(r.nodes, rotatingNode{Member: m, peer: &m})
		}
	}
	r.nodes = append(r.nodes, own)
	slices.SortFunc(r.nodes, func(a, b rotatingNode) int {
		switch {
		case a.hasControlPlane() == b.hasControlPlane():
			return cmp.Compare(a.Index, b.Index)
		case a.hasControlPlane():
			return -1
		}
		return 1
	})
	return nil
}
