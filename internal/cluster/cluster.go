// Package cluster is the life of a cluster as the commands see it: up, down,
// delete, and what can be asked of one in between.
package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"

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

var notInName = regexp.MustCompile(`[^a-z0-9]+`)

// HostNodeName is the name of a node that joins from this host, unless the user
// gives it one.
func HostNodeName() string {
	name, _ := os.Hostname()
	name, _, _ = strings.Cut(strings.ToLower(name), ".")
	name = notInName.ReplaceAllString(name, "-")
	// Hosts of one site tend to differ at the end.
	return cmp.Or(strings.Trim(name[max(len(name)-40, 0):], "-"), "node")
}

// Default is what a command acts on when no name is given: DefaultName, unless
// this host has joined a cluster and has none of its own.
func Default(home state.Home) state.Cluster {
	usual, node := state.Cluster{Home: home, Name: DefaultName}, state.Cluster{Home: home, Name: HostNodeName()}
	if r, _ := node.Load(); r != nil && r.Joined != nil && (!usual.Exists() || keeper.OtherHost(usual.Node()) != "") {
		return node
	}
	return usual
}

// NameVariable is the environment's way to name a cluster.
const NameVariable = "KELP_CLUSTER"

// Command spells a kelp command that acts on this cluster, if it is typed where
// this one was. It reads the state folder, so call it only for a message.
func Command(c state.Cluster, verb string) string {
	if cmp.Or(os.Getenv(NameVariable), c.Name) == c.Name && c == Default(c.Home) {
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
