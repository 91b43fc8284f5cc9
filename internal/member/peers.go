package member

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"kelp/internal/atomicfile"
)

// Peers is the file in which a host remembers the cluster's members. The API
// and etcd are reached through the mesh, so a node that starts cannot ask them.
type Peers string

// Load returns the members, or none if there is no file.
func (p Peers) Load() ([]Member, error) {
	data, err := os.ReadFile(string(p))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var members []Member
	if err := json.Unmarshal(data, &members); err != nil {
		return nil, fmt.Errorf("read %s: %w", p, err)
	}
	return members, nil
}

// Save replaces the members.
func (p Peers) Save(members []Member) error {
	data, err := json.MarshalIndent(members, "", "  ")
	if err != nil {
		return err
	}
	return atomicfile.Write(string(p), append(data, '\n'), 0o600)
}
