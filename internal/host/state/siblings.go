package state

import (
	"errors"
	"fmt"
	"regexp"
	"slices"

	"kelp/internal/contract/member"
)

var numbered = regexp.MustCompile(`^(.+)-[0-9]+$`)

// Parent names the cluster that starts and stops this node, if one does. The
// record may be nil.
func (r *Record) Parent() string {
	if r == nil || r.Joined == nil {
		return ""
	}
	return r.Joined.Parent
}

// Siblings lists the further nodes that c runs on this host, also those whose
// record is damaged. The error names each folder of which kelp cannot tell.
func (c Cluster) Siblings() ([]Cluster, error) {
	all, err := c.Home.Clusters()
	var siblings []Cluster
	for _, other := range all {
		if name := numbered.FindStringSubmatch(other.Name); name == nil || name[1] != c.Name {
			continue
		}
		if r, loadErr := other.Load(); r.Parent() == c.Name || loadErr != nil && c.hasMember(other) {
			siblings = append(siblings, other)
		} else if loadErr != nil {
			err = errors.Join(err, fmt.Errorf("%q may be a node of cluster %q, but %w", other.Name, c.Name, loadErr))
		}
	}
	return siblings, err
}

// hasMember reports whether c knows the key in other's folder.
func (c Cluster) hasMember(other Cluster) bool {
	key, err := other.Node().Key()
	members, _ := c.Node().Peers().Load()
	return err == nil && slices.ContainsFunc(members, func(m member.Member) bool { return m.MeshKey == key.Public() })
}
