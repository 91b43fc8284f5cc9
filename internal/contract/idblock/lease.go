package idblock

import (
	"encoding/json"
	"fmt"
)

// LeasesFile is the record of a node's leases, in nodefs.IDs.
const LeasesFile = "leases.json"

// Lease is a block that is in use.
type Lease struct {
	// Owner names the pod or sandbox.
	Owner string `json:"owner"`
	// Anchor is a path that exists for as long as the owner does. Once it is
	// gone the block is free again, so no crash can leak one.
	Anchor string `json:"anchor"`
	// Slot is the block's place in the pool that it came from.
	Slot int `json:"slot"`
	Block
	// Claims are the owner's, with spaces between them.
	Claims string `json:"claims,omitempty"`
	// Widest is the longest High that any owner of this block has had since this
	// one came. Their files may be on a claim, so the next owner goes on from it.
	Widest string `json:"widest,omitempty"`
}

// Parse reads the content of LeasesFile.
func Parse(data []byte) ([]Lease, error) {
	var leases []Lease
	if err := json.Unmarshal(data, &leases); err != nil {
		return nil, fmt.Errorf("read the record of ID blocks, %s: %w", LeasesFile, err)
	}
	return leases, nil
}
