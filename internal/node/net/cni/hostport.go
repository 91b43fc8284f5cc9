package cni

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/containernetworking/plugins/plugins/ipam/host-local/backend/disk"

	"kelp/internal/node/net/nft"
)

// HostPort is a port of the node that leads to a pod.
type HostPort struct {
	HostPort      uint16 `json:"hostPort"`
	ContainerPort uint16 `json:"containerPort"`
	Protocol      string `json:"protocol"`
	// HostIP is the one address of the node that has the port. Empty means all
	// of them, and an unspecified address all of its family.
	HostIP string `json:"hostIP,omitempty"`
}

var protocolNumbers = map[string]int{"tcp": 6, "udp": 17, "sctp": 132}

func openHostPorts(ctx context.Context, s State, a Attachment) error {
	for _, p := range a.HostPorts {
		if _, err := netip.ParseAddr(p.HostIP); p.HostIP != "" && err != nil {
			return fmt.Errorf("hostIP %q is not an IP address", p.HostIP)
		}
	}
	// This lets the node's clients use 127.0.0.1. The guard chain keeps the pod
	// from using it the other way (CVE-2020-8558).
	if err := sysctl("ipv4", a.Link, "route_localnet", "1"); err != nil {
		return err
	}
	if err := syncHostPorts(ctx, s); err != nil {
		return err
	}
	return forgetEarlyFlows(a)
}

// syncHostPorts makes the kernel's maps agree with the records.
func syncHostPorts(ctx context.Context, s State) error {
	lock, err := disk.NewFileLock(string(s))
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := lock.Lock(); err != nil {
		return err
	}
	all, err := s.Attachments()
	if err != nil {
		return err
	}
	var script nft.Script
	sets := hostPortElements(all)
	for _, name := range slices.Sorted(maps.Keys(sets)) {
		kind := "map"
		if name == "hairpin4" || name == "hairpin6" {
			kind = "set"
		}
		script.Add("flush %s %s %s", kind, table, name)
		script.AddElements(table+" "+name, slices.Sorted(maps.Values(sets[name])))
	}
	return script.Run(ctx)
}

// hostPortElements gives the elements of each map and set, by their keys.
// Where a pod claims the port of one that is still stopping, the newer wins.
func hostPortElements(all []Attachment) map[string]map[string]string {
	sets := map[string]map[string]string{"bound4": {}, "bound6": {}, "any4": {}, "any6": {}, "hairpin4": {}, "hairpin6": {}}
	slices.SortFunc(all, func(a, b Attachment) int { return a.Created.Compare(b.Created) })
	for _, a := range all {
		if a.Leaving {
			continue
		}
		for _, addr := range a.Addrs {
			v := "4"
			if addr.Is6() {
				v = "6"
			}
			for _, p := range a.HostPorts {
				set, key := "any"+v, fmt.Sprintf("%d . %d", protocolNumbers[p.Protocol], p.HostPort)
				if p.HostIP != "" {
					on, err := netip.ParseAddr(p.HostIP)
					// A zone is the user's text, and means nothing to nft.
					if on = on.Unmap().WithZone(""); err != nil || on.Is6() != addr.Is6() {
						continue
					}
					if !on.IsUnspecified() {
						set, key = "bound"+v, on.String()+" . "+key
					}
				}
				sets[set][key] = fmt.Sprintf("%s : %s . %d", key, addr, p.ContainerPort)
				sets["hairpin"+v][addr.String()] = fmt.Sprintf("%s . %s", addr, addr)
			}
		}
	}
	return sets
}
