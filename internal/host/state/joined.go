package state

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"

	"kelp/internal/contract/member"
	"kelp/internal/contract/mixed"
	"kelp/internal/contract/pki"
	"kelp/internal/contract/plan"
	"kelp/internal/sys/atomicfile"
)

// Joined is the place of a node in a cluster that began elsewhere. Its folder
// is that of a Cluster, named for the node.
type Joined struct {
	// Cluster is the name under which that cluster was made.
	Cluster string `json:"cluster"`
	Index   int    `json:"index"`
	Worker  bool   `json:"worker,omitempty"`
	// Parent is the cluster in this state folder that starts and stops the node.
	Parent string `json:"parent,omitempty"`
	// Mixed is set if the cluster is not kelp's. Cluster is then its API's URL.
	Mixed *mixed.Cluster `json:"foreign,omitempty"`
}

// Role is the node's part in its cluster. The record may be nil.
func (r *Record) Role() plan.Role {
	switch {
	case r == nil || r.Joined == nil:
		return plan.First
	case r.Joined.Mixed != nil:
		return plan.MixedWorker
	case r.Joined.Parent != "":
		return plan.Sibling
	case r.Joined.Worker:
		return plan.Worker
	}
	return plan.ControlPlane
}

// Noun is what messages call the record's owner: a node if it has joined, and
// else a cluster. The record may be nil.
func (r *Record) Noun() string {
	if r.Role().HasJoined() {
		return "node"
	}
	return "cluster"
}

// Authority is CA as DER, or nil.
func (r *Record) Authority() []byte { return pki.DER(r.CA) }

// Peers is the file with the cluster's members.
func (n Node) Peers() member.Peers { return member.Peers(filepath.Join(string(n), "peers.json")) }

// KeyFile holds the node's private mesh key.
func (n Node) KeyFile() string { return filepath.Join(string(n), "member.key") }

// Key reads KeyFile.
func (n Node) Key() (member.Key, error) {
	var key member.Key
	text, err := os.ReadFile(n.KeyFile())
	if err == nil {
		if err = key.UnmarshalText(bytes.TrimSpace(text)); err != nil {
			err = fmt.Errorf("%s is damaged: %w", n.KeyFile(), err)
		}
	}
	return key, err
}

// SaveKey writes KeyFile. It needs the node's lock.
func (n Node) SaveKey(key member.Key) error {
	return atomicfile.Write(n.KeyFile(), []byte(key.String()+"\n"), 0o600)
}
