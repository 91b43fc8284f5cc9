package state

import (
	"cmp"
	"fmt"

	"kelp/internal/sys/version"
)

// firstKubernetes is that of the first release, whose records name no version.
const firstKubernetes = "v1.37.3"

// StoredKubernetes is the version that last started on the data.
func (r *Record) StoredKubernetes() string { return cmp.Or(r.Kubernetes, firstKubernetes) }

// CheckKubernetes fails unless the Kubernetes own may take over from stored, which
// is empty for the first release's. None goes back a minor version, and a control
// plane skips none, since each converts only what the last one wrote.
func CheckKubernetes(stored, own string, controlPlane bool) error {
	stored = cmp.Or(stored, firstKubernetes)
	switch from, to := version.Minor(stored), version.Minor(own); {
	case from < 0:
		return fmt.Errorf("it calls its Kubernetes %.40q, which is no version that this kelp knows", stored)
	case from > to:
		return fmt.Errorf("it is of Kubernetes %s, and this kelp has the older %s, to which there is no way back; upgrade kelp to one with Kubernetes v1.%d", stored, own, from)
	case controlPlane && to > from+1:
		return fmt.Errorf("it is of Kubernetes %s, and this kelp has %s; Kubernetes cannot skip a minor version, so first run it with a kelp that has v1.%d", stored, own, from+1)
	}
	return nil
}
