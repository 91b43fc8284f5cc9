package spec

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/moby/sys/user"
	specs "github.com/opencontainers/runtime-spec/specs-go"
)

// IDs are the users and groups that exist for a process.
type IDs struct {
	UIDs, GIDs []specs.LinuxIDMapping
}

// NodeIDs returns the IDs of the calling process's user namespace.
func NodeIDs() (IDs, error) {
	uids, uidErr := user.CurrentProcessUIDMap()
	gids, gidErr := user.CurrentProcessGIDMap()
	return IDs{mappings(uids), mappings(gids)}, errors.Join(uidErr, gidErr)
}

func mappings(lines []user.IDMap) (all []specs.LinuxIDMapping) {
	for _, line := range lines {
		all = append(all, specs.LinuxIDMapping{ContainerID: uint32(line.ID), HostID: uint32(line.ParentID), Size: uint32(line.Count)})
	}
	return all
}

// CheckUser refuses a process whose user or groups do not exist. A runtime
// would fail too, but with no more than "invalid argument".
func CheckUser(s *specs.Spec, node IDs) error {
	ids, where, remedy := node, "this node", "ask the admin for more IDs in /etc/subuid and /etc/subgid"
	if len(s.Linux.UIDMappings) > 0 {
		ids = IDs{s.Linux.UIDMappings, s.Linux.GIDMappings}
		where, remedy = "the pod's user namespace", "raise userNamespaces.idsPerPod in kelp's config"
	}
	wanted := s.Process.User
	if !mapped(ids.UIDs, wanted.UID) {
		return fmt.Errorf("user %d (runAsUser, or the image's USER) is beyond the IDs of %s, which are %s; use one of those, or %s",
			wanted.UID, where, describe(ids.UIDs), remedy)
	}
	for _, gid := range append([]uint32{wanted.GID}, wanted.AdditionalGids...) {
		if !mapped(ids.GIDs, gid) {
			return fmt.Errorf("group %d (runAsGroup, fsGroup, supplementalGroups, or the image's) is beyond the IDs of %s, which are %s; use one of those, or %s",
				gid, where, describe(ids.GIDs), remedy)
		}
	}
	return nil
}

// AllowPing lets every group of a pod open ping sockets, as on a rootful node.
// containerd leaves the setting out in a user namespace, since the range that
// it would write is not mapped there.
func AllowPing(s *specs.Spec, node IDs) {
	const key = "net.ipv4.ping_group_range"
	if _, set := s.Linux.Sysctl[key]; set || !IsSandbox(s) || Namespace(s, specs.NetworkNamespace) == nil {
		return
	}
	gids := node.GIDs
	if len(s.Linux.GIDMappings) > 0 {
		gids = s.Linux.GIDMappings
	}
	if s.Linux.Sysctl == nil {
		s.Linux.Sysctl = map[string]string{}
	}
	// The kernel compares the node's numbers, and a small block's are in another order.
	last := gids[len(gids)-1]
	if len(s.Linux.GIDMappings) > 0 {
		last = slices.MaxFunc(gids, func(a, b specs.LinuxIDMapping) int { return cmp.Compare(a.HostID, b.HostID) })
	}
	s.Linux.Sysctl[key] = fmt.Sprintf("0 %d", min(last.ContainerID+last.Size-1, 1<<31-1))
}

func mapped(all []specs.LinuxIDMapping, id uint32) bool {
	return slices.ContainsFunc(all, func(m specs.LinuxIDMapping) bool {
		return id >= m.ContainerID && id-m.ContainerID < m.Size
	})
}

// describe spells the IDs as "0-4094 and 65534", joining ranges that touch.
func describe(all []specs.LinuxIDMapping) string {
	var parts []string
	for i := 0; i < len(all); i++ {
		first, end := all[i].ContainerID, all[i].ContainerID+all[i].Size
		for ; i+1 < len(all) && all[i+1].ContainerID == end; i++ {
			end += all[i+1].Size
		}
		if end-first == 1 {
			parts = append(parts, fmt.Sprint(first))
		} else {
			parts = append(parts, fmt.Sprintf("%d-%d", first, end-1))
		}
	}
	return strings.Join(parts, " and ")
}
