package member

import (
	"errors"
	"io/fs"

	"kelp/internal/sys/sparefile"
)

// Peers is the file in which a host remembers the cluster's members. The API
// and etcd are reached through the mesh, so a node that starts cannot ask them.
// For the same reason it could not make up for the file's loss, so there is a copy.
type Peers string

// Load returns the members, or none if there is no file.
func (p Peers) Load() ([]Member, error) {
	var members []Member
	if err := sparefile.Read(string(p), &members); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return members, nil
}

// Save replaces the members.
func (p Peers) Save(members []Member) error { return sparefile.Replace(string(p), members) }
