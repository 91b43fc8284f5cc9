package state

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"kelp/internal/atomicfile"
	"kelp/internal/foreign"
	"kelp/internal/member"
	"kelp/internal/pki"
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
	// Foreign is set if the cluster is not kelp's. Cluster is then its API's URL.
	Foreign *foreign.Cluster `json:"foreign,omitempty"`
}

// Foreign returns the node's cluster if that is not kelp's, or nil.
func (r *Record) Foreign() *foreign.Cluster {
	if r.Joined == nil {
		return nil
	}
	return r.Joined.Foreign
}

// Worker reports whether the node has no control plane.
func (r *Record) Worker() bool { return r.Joined != nil && r.Joined.Worker }

// Noun is what messages call the record's owner: a node if it has joined, and
// else a cluster. The record may be nil.
func (r *Record) Noun() string {
	if r != nil && r.Joined != nil {
		return "node"
	}
	return "cluster"
}

// Authority is CA as DER, or nil.
func (r *Record) Authority() []byte { return pki.DER(r.CA) }

// Siblings lists the further nodes that c runs on this host.
func (c Cluster) Siblings() []Cluster {
	all, _ := c.Home.Clusters()
	var siblings []Cluster
	for _, other := range all {
		if r, _ := other.Load(); r != nil && r.Joined != nil && r.Joined.Parent == c.Name {
			siblings = append(siblings, other)
		}
	}
	return siblings
}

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

// EnsureKey is Key, and makes one if there is none. It needs the node's lock.
func (n Node) EnsureKey() (member.Key, error) {
	key, err := n.Key()
	if errors.Is(err, fs.ErrNotExist) {
		key = member.NewKey()
		err = atomicfile.Write(n.KeyFile(), []byte(key.String()+"\n"), 0o600)
	}
	return key, err
}
