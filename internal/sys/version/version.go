// Package version holds what the build says about itself. The Makefile sets
// the values through the linker.
package version

import (
	"fmt"
	"slices"
)

// The versions of kelp and of the upstream parts that it carries.
var (
	Kelp       = "unknown"
	Kubernetes = "unknown"
	Containerd = "unknown"
	Etcd       = "unknown"
	Runc       = "unknown"
	GVisor     = "unknown"
)

// Minor returns the N of a Kubernetes version that starts v1.N, or else -1.
func Minor(kubernetes string) (minor int) {
	if _, err := fmt.Sscanf(kubernetes, "v1.%d", &minor); err != nil {
		return -1
	}
	return minor
}

// Newer reports whether the Kubernetes version a comes after b.
func Newer(a, b string) bool {
	numbers := func(kubernetes string) []int {
		n := make([]int, 2)
		_, _ = fmt.Sscanf(kubernetes, "v1.%d.%d", &n[0], &n[1]) // What is missing counts as 0.
		return n
	}
	return slices.Compare(numbers(a), numbers(b)) > 0
}
