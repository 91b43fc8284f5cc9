package member

import (
	"fmt"

	"kelp/internal/sys/version"
)

// CheckSkew applies upstream's rules to the versions of a cluster and of a node:
// a worker may be up to three minor versions behind, and a control-plane node
// joins at the cluster's own.
func CheckSkew(cluster, node string, controlPlane bool) error {
	oldest, newest := version.Minor(cluster)-3, version.Minor(cluster)
	wanted := fmt.Sprintf("v1.%d to v1.%d", oldest, newest)
	if controlPlane {
		oldest, wanted = newest, fmt.Sprintf("v1.%d", newest)
	}
	if newest < 0 {
		return fmt.Errorf("version mismatch: the cluster calls its version %q, which is none of Kubernetes 1", cluster)
	} else if own := version.Minor(node); own < oldest || own > newest {
		return fmt.Errorf("version mismatch: the cluster runs Kubernetes %s, and this kelp has %s; use a kelp with %s, or change the cluster's version", cluster, node, wanted)
	}
	return nil
}
