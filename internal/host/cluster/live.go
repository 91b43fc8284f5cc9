package cluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"kelp/internal/contract/plan"
	"kelp/internal/host/images"
	"kelp/internal/host/keeper"
	"kelp/internal/host/state"
)

// siblingTime is how long a further node's keeper has to say how it is.
const siblingTime = 15 * time.Second

// AppliedMessage tells the user of settings that have changed on a running cluster.
func AppliedMessage(names []string) string {
	return "Applied with no restart: " + strings.Join(names, ", ") + "."
}

// mentionApplied adds to the error of a later step that the settings have changed all the same.
func (n *runningNode) mentionApplied(err error) error {
	if len(n.applied) == 0 {
		return err
	}
	return fmt.Errorf("%w\n%s", err, AppliedMessage(n.applied))
}

// applySettings lays this command's settings over those in force, on all of this
// host's nodes. The first node's editor keeps other commands out meanwhile.
func (n *runningNode) applySettings(ctx context.Context, s Settings, p Progress) error {
	first, err := client(n.cluster).EditSettings(ctx)
	if err != nil {
		return err
	}
	defer first.Close()
	// Another command may have changed them since the status was read.
	wanted, err := s.apply(n.cluster, n.config.WithLive(first.Before.Config))
	if err != nil {
		return err
	}
	next := keeper.Settings{Config: wanted.Live(), Search: first.Before.Search}
	if next.Images, err = images.Gather(ctx, wanted.Images, os.Environ(), first.Before.Images); err != nil {
		return unchanged(err)
	}
	changed := first.Before.Changed(next)
	if len(changed) > 0 {
		err = changeAll(ctx, n.cluster, first, next)
	} else {
		// The keeper only notes where they came from.
		err = first.Do(ctx, plan.Apply, next)
	}
	if err != nil {
		return err
	}
	n.config, n.applied = n.config.WithLive(wanted), changed
	for _, note := range next.Images.Notes {
		if !slices.Contains(first.Before.Images.Notes, note) {
			p.Note(note)
		}
	}
	return nil
}

// shareSettings gives the first node's settings to a further node that has
// others: one that was started from another shell, or during a change.
func (n *runningNode) shareSettings(ctx context.Context) error {
	if n.config.Nodes.Count <= 1 || !n.canChange {
		return nil
	}
	first, err := client(n.cluster).EditSettings(ctx)
	if err != nil {
		return err
	}
	defer first.Close()
	return changeAll(ctx, n.cluster, first, first.Before)
}

// nodeEditor is a node's editor, and what its errors begin with.
type nodeEditor struct {
	*keeper.SettingsEditor
	prefix string
}

func (e nodeEditor) do(ctx context.Context, step plan.Step, s keeper.Settings) error {
	if err := e.Do(ctx, step, s); err != nil {
		return fmt.Errorf("%s%w", e.prefix, err)
	}
	return nil
}

// changeAll puts next in force on all of c's nodes that run on this host, or on none.
func changeAll(ctx context.Context, c state.Cluster, first *keeper.SettingsEditor, next keeper.Settings) error {
	nodes := []nodeEditor{{first, ""}}
	siblings, _ := c.Siblings() // startSiblings tells of a folder that cannot be read.
	for _, sibling := range siblings {
		editor, err := editSibling(ctx, sibling)
		if err != nil {
			return unchanged(fmt.Errorf("node %s: %w", sibling.Name, err))
		} else if editor != nil {
			defer editor.Close()
			nodes = append(nodes, nodeEditor{editor, "node " + sibling.Name + ": "})
		}
	}
	for _, node := range nodes {
		if err := node.do(ctx, plan.Check, next); err != nil {
			return unchanged(err)
		}
	}
	// An interrupt must not leave the nodes with different settings. Each part has a time limit.
	ctx = context.WithoutCancel(ctx)
	for i, node := range nodes {
		err := node.do(ctx, plan.Apply, next)
		if err == nil {
			continue
		}
		var stuck error
		for _, done := range slices.Backward(nodes[:i]) {
			stuck = errors.Join(stuck, done.do(ctx, plan.Revert, done.Before))
		}
		if stuck != nil {
			return fmt.Errorf("%w\nThe old settings could not be put back everywhere: %w", err, stuck)
		}
		return unchanged(err)
	}
	return nil
}

// editSibling returns nil for a node that is not up, or is an older kelp's. It
// gets the first node's settings when it next starts.
func editSibling(ctx context.Context, c state.Cluster) (editor *keeper.SettingsEditor, _ error) {
	ctx, cancel := context.WithTimeoutCause(ctx, siblingTime, fmt.Errorf("its keeper does not answer within %s", siblingTime))
	defer cancel()
	s, err := client(c).Status(ctx)
	if err == nil && s.Revision > 0 && (s.State == keeper.Running || s.State == keeper.Degraded) {
		editor, err = client(c).EditSettings(ctx)
	}
	if errors.Is(err, keeper.ErrAbsent) {
		return nil, nil
	}
	return editor, err
}

func unchanged(cause error) error { return fmt.Errorf("%w\nThe old settings stay in force", cause) }
