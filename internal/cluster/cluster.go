// Package cluster is the life of a cluster as the commands see it: up, down,
// delete, and what can be asked of one in between.
package cluster

import (
	"errors"
	"fmt"

	"kelp/internal/keeper"
	"kelp/internal/state"
)

// Progress hears how an operation goes.
type Progress interface {
	// Step announces work that has begun. Calling done reports its success.
	Step(name string) (done func())
	// Note says something that the user should know.
	Note(text string)
}

// ErrNotFound means that there is no cluster of that name.
var ErrNotFound = errors.New("does not exist")

// load reads the record of a cluster that must exist.
func load(c state.Cluster) (*state.Record, error) {
	record, err := c.Load()
	if err == nil && record == nil {
		err = fmt.Errorf("cluster %q %w; create it with %s", c.Name, ErrNotFound, Command(c, "up"))
	}
	return record, err
}

// DefaultName is the cluster that commands act on unless told otherwise.
const DefaultName = "kelp"

// Command spells a kelp command for this cluster.
func Command(c state.Cluster, verb string) string {
	if c.Name == DefaultName {
		return "kelp " + verb
	}
	return "kelp --name " + c.Name + " " + verb
}

func client(c state.Cluster) keeper.Client { return keeper.Client{Node: c.Node()} }

// elsewhere fails if another host that shares the state folder runs the cluster.
// Call it when the lock is held and no keeper answers.
func elsewhere(c state.Cluster) error {
	if other := keeper.OtherHost(c.Node()); other != "" {
		return fmt.Errorf("cluster %q is running on the host %s; use it there, or pick another cluster with --name", c.Name, other)
	}
	return nil
}
