// Package version holds what the build says about itself. The Makefile sets
// the values through the linker.
package version

// The versions of kelp and of the upstream parts that it carries.
var (
	Kelp       = "unknown"
	Kubernetes = "unknown"
	Containerd = "unknown"
	Etcd       = "unknown"
	Runc       = "unknown"
	GVisor     = "unknown"
)
