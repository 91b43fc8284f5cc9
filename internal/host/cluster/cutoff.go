package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"kelp/internal/contract/member"
	"kelp/internal/host/join"
	"kelp/internal/host/state"
	"kelp/internal/sys/health"
)

// A running node cannot know that its cluster has dropped it, since it is cut off
// first. So commands ask the control plane for it, outside the mesh.

// askTime is how long they wait for the answer.
const askTime = 3 * time.Second

// errOutdated means that no control-plane node has the key and address that a member knows.
var errOutdated = errors.New("the control plane has a new key or address, which this node has not heard of")

// askMembership returns member.ErrNoMember or errOutdated, and nil if all is well or
// the cluster cannot be asked. j may be nil.
func askMembership(ctx context.Context, c state.Cluster, r *state.Record, j *Joining) error {
	ctx, cancel := context.WithTimeout(ctx, askTime)
	defer cancel()
	err := callOthers(c, r, j, func(api join.Member, known []member.Member) error {
		w, err := api.Welcome(ctx)
		if err == nil && !slices.ContainsFunc(w.Members, func(now member.Member) bool {
			return now.ControlPlane() && slices.ContainsFunc(known, func(m member.Member) bool { return m.MeshKey == now.MeshKey && m.API == now.API })
		}) {
			return errOutdated
		}
		return err
	})
	if errors.Is(err, member.ErrNoMember) || errors.Is(err, errOutdated) {
		return err
	}
	return nil
}

// explainMembership adds the remedy to an error of askMembership.
func explainMembership(c state.Cluster, r *state.Record, err error) error {
	switch parent := (state.Cluster{Home: c.Home, Name: r.Parent()}); {
	case err == nil:
		return nil
	case parent.Name != "" && errors.Is(err, errOutdated):
		return fmt.Errorf("%w; %s restarts it", err, Command(parent, "up"))
	case errors.Is(err, errOutdated):
		return fmt.Errorf("%w; run %s, then %s", err, Command(c, "down"), Command(c, "up"))
	case parent.Name != "":
		return fmt.Errorf("%w: its Node was deleted; %s brings it back, and %s removes it", err, Command(parent, "up"), deleteNodeCommand(parent, c.Name))
	case r.Role().IsWorker():
		return fmt.Errorf("%w: its Node was deleted; join again with a new token, or run %s", err, Command(c, "delete"))
	}
	return fmt.Errorf("%w: its Node was deleted; run %s, and then join anew", err, Command(c, "delete"))
}

// checkMember fails if the cluster says that a node which still runs has lost its place.
func checkMember(ctx context.Context, c state.Cluster, r *state.Record) error {
	return explainMembership(c, r, askMembership(ctx, c, r, nil))
}

// StopIfCutOff comes before a start with a token. It stops a node that still runs
// and has lost its place, if the token can give it one again.
func (j *Joining) StopIfCutOff(ctx context.Context, c state.Cluster, p Progress) error {
	// The start says what is wrong with a folder that it cannot use.
	r, err := loadToStart(c, UpOptions{Join: j})
	if err != nil || r == nil || CheckRunning(ctx, c) != nil {
		return nil
	}
	cause := askMembership(ctx, c, r, j)
	if cause == nil || errors.Is(cause, member.ErrNoMember) && !r.Role().IsWorker() {
		return explainMembership(c, r, cause)
	}
	if _, err := join.Present(ctx, j.Token); err != nil {
		return err
	}
	p.Note(fmt.Sprintf("the node %s is restarted to join again, since %v", c.Name, cause))
	lock, err := seize(ctx, c, client(c).Stop, p)
	if err == nil {
		lock.Close()
	}
	return err
}

// blameMembership replaces a node's problems, if they all follow from its being cut off.
func blameMembership(ctx context.Context, c state.Cluster, r *state.Record, found *health.Report) {
	if len(found.Problems) == 0 {
		return
	}
	if err := checkMember(ctx, c, r); err != nil {
		found.Problems = []string{err.Error()}
	}
}
