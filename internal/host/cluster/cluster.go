// Package cluster carries out kelp's commands on a cluster, such as up, join,
// down, delete and status. Package cli parses them and prints the results.
package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"

	"kelp/internal/host/keeper"
	"kelp/internal/host/state"
)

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
	if r, _ := node.Load(); r.Role().HasJoined() && (!usual.Exists() || keeper.OtherHost(usual.Node()) != "") {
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
