package agent

import (
	"os"
	"reflect"
	"slices"

	"kelp/internal/contract/config"
	contract "kelp/internal/contract/direct"
	"kelp/internal/contract/ports"
	"kelp/internal/host/net/direct"
	"kelp/internal/sys/conntrack"
)

// DirectFiles are what the agent needs for direct sockets.
type DirectFiles struct {
	// Sockets is the folder that the node knows as nodefs.Sockets, and Conntrack a conntrack.Socket of the node's.
	Sockets, Conntrack *os.File
}

// directPods returns nil unless the node has direct sockets.
func (a *agent) directPods() *direct.Pods {
	if a.Direct == "" {
		return nil
	}
	return &direct.Pods{Seal: a.Direct, Sockets: os.NewFile(fdSockets, "sockets"), Conntrack: &conntrack.Table{Socket: os.NewFile(fdConntrack, "conntrack")}}
}

// endDeniedDirect ends the direct connections that a change of the settings no longer allows.
func (a *agent) endDeniedDirect(before, now config.Network) {
	if a.pods == nil || reflect.DeepEqual(before, now) {
		return
	}
	moved := before.PublishAddress != now.PublishAddress || !slices.Equal(before.PortMappings, now.PortMappings)
	held := a.publisher.Held()
	a.pods.ResetDenied(func(label contract.Label, actual contract.Flow) bool {
		switch label.Kind {
		case contract.Outward:
			return a.guard.policy.Allows(actual.Peer.Addr()) && !a.guard.Closes(ports.TCP, actual.Peer)
		case contract.Published:
			// Which user a client on loopback is, was not asked.
			if before.PublishToAllUsers && !now.PublishToAllUsers && actual.Local.Addr().IsLoopback() {
				return false
			}
			return !moved || slices.ContainsFunc(held, func(h ports.Held) bool {
				at := h.Address.Addr()
				return h.Protocol == ports.TCP && h.Address.Port() == actual.Local.Port() && (at.IsUnspecified() || at == actual.Local.Addr())
			})
		}
		return true
	})
}
