package snapshot

// The tests are outside the package, since they write snapshots with the node's Packer.
const (
	ManifestEntry = manifestEntry
	MaxPath       = maxPath
)

var EachRun = eachRun
