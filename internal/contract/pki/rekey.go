package pki

import (
	"crypto/ecdsa"
	"os"

	"kelp/internal/contract/plan"
)

// OfAnotherKey lists a worker's certificates that are not for key, as they are
// once it has joined with a new one. The cluster no longer honours them.
func OfAnotherKey(data *os.Root, n *plan.Node, key *ecdsa.PrivateKey) (paths []string) {
	if !n.Role.IsWorker() {
		return nil
	}
	s := store{data: data}
	for id := range workerTemplates(n.Name, n.Addresses, n.Index) {
		if leaf, err := s.pair(id.File(), id.File()); err == nil && !leaf.key.Equal(key) {
			paths = append(paths, id.File())
		}
	}
	return paths
}
