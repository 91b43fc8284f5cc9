package cluster

import (
	"context"
	"errors"
	"fmt"
	"time"

	"kelp/internal/contract/member"
	"kelp/internal/host/join"
	"kelp/internal/host/state"
)

// leaveTime bounds the last request of a node that is being deleted.
const leaveTime = 20 * time.Second

var errNoAnswer = errors.New("the cluster does not answer")

// leave takes a node out of a cluster that goes on without it. r may be nil.
func leave(ctx context.Context, c state.Cluster, r *state.Record, p Progress) {
	if members, _ := c.Node().Peers().Load(); !r.Role().HasJoined() || len(members) == 0 {
		withdraw(ctx, c, p)
	}
	if r == nil {
		return
	}
	if r.Role().IsMixed() {
		p.Note(fmt.Sprintf("a node may not remove itself from the cluster at %s; its administrator runs: kubectl delete node %s", r.Joined.Mixed.Server, c.Name))
		return
	}
	ctx, cancel := context.WithTimeoutCause(ctx, leaveTime, errNoAnswer)
	defer cancel()
	err := callOthers(c, r, nil, func(api join.Member, _ []member.Member) error { return api.Leave(ctx) })
	if err != nil && !errors.Is(err, member.ErrNoMember) {
		p.Note(fmt.Sprintf("the node could not leave its cluster: %v; if the cluster goes on, run kubectl delete node %s there", err, c.NodeName(r)))
	}
}

// callOthers calls the other control-plane nodes as this one, if it knows of any
// or j names some. It passes on the members that the node knows.
func callOthers(c state.Cluster, r *state.Record, j *Joining, call func(join.Member, []member.Member) error) (err error) {
	ms := &membership{c: c, joining: j}
	ms.members, _ = c.Node().Peers().Load()
	if j == nil && !ms.hasOtherControlPlane(c.NodeName(r)) {
		return nil
	}
	if ms.key, err = c.Node().Key(); err != nil {
		return err
	}
	api, err := ms.controlPlane(r.Authority())
	if err != nil {
		return err
	}
	return call(api, ms.members)
}
