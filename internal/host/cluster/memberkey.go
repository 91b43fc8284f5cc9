package cluster

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"kelp/internal/contract/member"
	"kelp/internal/host/state"
)

// findKey reads the key by which the cluster knows the node, or picks a new one
// where that is safe. It writes nothing.
func (ms *membership) findKey(old *state.Record) (err error) {
	if ms.key, err = ms.c.Node().Key(); err == nil {
		return nil
	}
	missing, name := errors.Is(err, fs.ErrNotExist), ms.c.NodeName(old)
	if _, unreadable := errors.AsType[*fs.PathError](err); unreadable && !missing {
		return fmt.Errorf("read the node's key: %w", err)
	}
	joined := old.Role().HasJoined()
	had := joined || old != nil && slices.ContainsFunc(ms.members, func(m member.Member) bool { return m.Name == name })
	ms.key, ms.newKey, ms.lostKey = member.NewKey(), true, had
	if missing && !had {
		return nil
	}

	remove := "remove it, "
	if missing {
		err, remove = fmt.Errorf("%s is missing", ms.c.Node().KeyFile()), ""
	}
	var remedy string
	switch {
	case old != nil && !old.Role().IsWorker() && (joined || ms.hasOtherControlPlane(name)):
		remedy = fmt.Sprintf("run kubectl delete node %s on another control-plane node's host, then %s here, and join anew", name, Command(ms.c, "delete"))
	case joined && old.Parent() == "" && (!missing || ms.joining == nil):
		remedy = fmt.Sprintf("%srun kubectl delete node %s on a control-plane node's host, and then kelp join here with a new token, which keeps the node's data", remove, name)
	case !missing:
		remedy = "remove it, and the next start makes a new one"
	default:
		return nil
	}
	return fmt.Errorf("%w, and the other nodes know this one by that key; restore the file from a backup, or %s", err, remedy)
}

func (ms *membership) hasOtherControlPlane(name string) bool {
	return slices.ContainsFunc(ms.members, func(m member.Member) bool { return m.ControlPlane() && m.Name != name })
}

// keepKey stores a new key, and says so if it takes the place of a lost one.
func (ms *membership) keepKey(ctx context.Context, r *state.Record, p Progress) error {
	if !ms.newKey {
		return nil
	}
	if ms.lostKey && r.Parent() != "" {
		// This comes first, so that a crash in between leaves the key lost.
		first, _, err := admin(ctx, state.Cluster{Home: ms.c.Home, Name: r.Parent()})
		if err == nil {
			err = first.ReplaceKey(ctx, ms.self)
		}
		if err != nil {
			return fmt.Errorf("%s is missing, and the cluster did not take a new key: %w", ms.c.Node().KeyFile(), err)
		}
	}
	if err := ms.c.Node().SaveKey(ms.key); err != nil {
		return err
	}
	note := fmt.Sprintf("%s was missing, so the node %s gets a new key", ms.c.Node().KeyFile(), ms.self.Name)
	if ms.lostKey && !r.Role().HasJoined() {
		p.Note(note + "; on each other host that has joined, run kelp down and kelp up")
	} else if ms.lostKey {
		p.Note(note)
	}
	return nil
}
