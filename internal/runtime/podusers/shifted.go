package podusers

import (
	"kelp/internal/layout"
	"kelp/internal/runtime/idpool"
)

// claimRecords is the lasting folder of the node's claims.
const claimRecords = layout.IDs + "/claims"

// ShiftedVolumes returns the volumes whose files have the IDs of a pod's block,
// by their paths.
func ShiftedVolumes() (map[string]idpool.Block, error) {
	records, err := holdings(claimRecords, anyFamily)
	shifted := map[string]idpool.Block{}
	for _, r := range records {
		shifted[r.Path] = r.Block
	}
	return shifted, err
}
