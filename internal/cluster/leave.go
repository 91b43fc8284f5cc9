package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"kelp/internal/join"
	"kelp/internal/member"
	"kelp/internal/state"
)

// leaveTime bounds the farewell of a node that is being deleted.
const leaveTime = 20 * time.Second

// leave takes a node out of a cluster that goes on without it.
func leave(ctx context.Context, c state.Cluster, r *state.Record, p Progress) {
	if f := r.Foreign(); f != nil {
		p.Note(fmt.Sprintf("a node may not remove itself from the cluster at %s; its administrator runs: kubectl delete node %s", f.Server, c.Name))
		return
	}
	ctx, cancel := context.WithTimeoutCause(ctx, leaveTime, errors.New("the cluster does not answer"))
	defer cancel()
	err := callOthers(c, r, func(line join.Member) error { return line.Leave(ctx) })
	if err != nil && !errors.Is(err, join.ErrNoMember) {
		p.Note(fmt.Sprintf("the node could not leave its cluster: %v; if the cluster goes on, run kubectl delete node %s there", err, c.NodeName(r)))
	}
}

// checkMember fails if the cluster says that a node which still runs has been
// deleted. The node cannot know, since it was cut off first.
func checkMember(ctx context.Context, c state.Cluster, r *state.Record) error {
	ctx, cancel := context.WithTimeout(ctx, greetTime)
	defer cancel()
	err := callOthers(c, r, func(line join.Member) error { _, err := line.Welcome(ctx); return err })
	if errors.Is(err, join.ErrNoMember) {
		return fmt.Errorf("%w: its Node was deleted; run %s, and then this command again", err, Command(c, "down"))
	}
	return nil
}

// callOthers calls the other control-plane nodes as this one, if there are any.
func callOthers(c state.Cluster, r *state.Record, call func(join.Member) error) error {
	members, _ := c.Node().Peers().Load()
	if !slices.ContainsFunc(members, func(m member.Member) bool { return m.ControlPlane() && m.Name != c.NodeName(r) }) {
		return nil
	}
	key, err := c.Node().Key()
	if err != nil {
		return err
	}
	line, err := (&standing{c: c, members: members, key: key}).line(r.Authority())
	if err != nil {
		return err
	}
	return call(line)
}
