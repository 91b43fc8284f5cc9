package podusers

import (
	"cmp"
	"fmt"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kelp/internal/contract/idblock"
)

// Wanted reports whether a pod asks for a user namespace of its own.
func Wanted(pod *cri.PodSandboxConfig) bool {
	userns := usernsOf(pod)
	return userns != nil && userns.Mode == cri.NamespaceMode_POD // That mode is also the zero one.
}

func usernsOf(pod *cri.PodSandboxConfig) *cri.UserNamespace {
	return pod.GetLinux().GetSecurityContext().GetNamespaceOptions().GetUsernsOptions()
}

// checkMappings refuses what the runtime would, had the mappings not been replaced.
func checkMappings(userns *cri.UserNamespace) error {
	check := func(kind string, lines []*cri.IDMapping) error {
		switch {
		case len(lines) != 1:
			return fmt.Errorf("the user namespace has %d %s mappings, and must have one", len(lines), kind)
		case lines[0].GetContainerId() != 0 || lines[0].GetLength() == 0:
			return fmt.Errorf("the user namespace does not map %s 0", kind)
		}
		return nil
	}
	return cmp.Or(check("UID", userns.GetUids()), check("GID", userns.GetGids()))
}

func mappings(b idblock.Block) (uids, gids []*cri.IDMapping) {
	return []*cri.IDMapping{{HostId: b.UID, Length: b.Size}}, []*cri.IDMapping{{HostId: b.GID, Length: b.Size}}
}
