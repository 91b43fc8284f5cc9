package cluster

import (
	"fmt"

	"kelp/internal/contract/pki"
	"kelp/internal/host/join"
	"kelp/internal/host/state"
)

// Joining makes a start that of a node of another cluster.
type Joining struct {
	Token join.Token
	// parent is set for a sibling.
	parent string
}

// fits refuses to turn an existing folder into something else.
func (j *Joining) fits(c state.Cluster, old *state.Record) error {
	if j == nil || old == nil {
		return nil
	}
	var obstacle string
	switch {
	case !old.Role().HasJoined():
		obstacle = fmt.Sprintf("you have a cluster called %q, so no node can join under that name", c.Name)
	case !pki.SameCluster(old.Authority(), j.Token.CA):
		obstacle = fmt.Sprintf("the node %q has joined another cluster", c.Name)
	case old.Role().IsWorker() == j.Token.ControlPlane:
		obstacle = fmt.Sprintf("the node %q has joined in another role than this token's", c.Name)
	default:
		return nil
	}
	return fmt.Errorf("%s; use another --name, or run %s first", obstacle, Command(c, "delete"))
}

// Bootstrap makes a start that of a worker of a cluster that is not kelp's.
type Bootstrap struct {
	// Kubeconfig is the content of the file at Path.
	Kubeconfig []byte
	Path       string
}

// fits refuses to turn an existing folder into something else.
func (b *Bootstrap) fits(c state.Cluster, old *state.Record) error {
	if b == nil || old == nil || old.Role().IsMixed() {
		return nil
	}
	return fmt.Errorf("you have a %s called %q already; use another --name, or run %s first", old.Noun(), c.Name, Command(c, "delete"))
}
