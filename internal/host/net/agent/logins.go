package agent

import (
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/login"
	"kelp/internal/host/net/inbound"
	"kelp/internal/host/net/quota"
)

// otherUsers admits the host's other users to the API while the cluster has a login.
// They get an eighth of the flows at most. A worker's port stays its owner's.
func (a *agent) otherUsers(limits Limits) *inbound.OtherUsers {
	if !a.ControlPlane {
		return nil
	}
	return &inbound.OtherUsers{Source: a.Spec.Addresses.IPv4.OtherUser(), Share: quota.New(limits.Flows / 8), Admitted: func() bool {
		// The node can write to the folder, so the file is neither followed nor opened.
		var marker unix.Stat_t
		return unix.Fstatat(fdNodeSockets, login.MarkerName, &marker, unix.AT_SYMLINK_NOFOLLOW) == nil && time.Now().Before(time.Unix(marker.Mtim.Unix()))
	}}
}
