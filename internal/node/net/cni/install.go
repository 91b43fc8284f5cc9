package cni

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/net/nft"
	"kelp/internal/sys/atomicfile"
)

const table = "inet kelp-pods"

// Install prepares the node for pods, and makes the plugin known to
// containerd. It runs in the node, and may run again while pods do.
func Install(n *plan.Node) error {
	if n.Role.IsMixed() {
		return nil // Its cluster gives it a slice once the kubelet has registered.
	}
	var slices []netip.Prefix
	for _, f := range n.Addresses.Families() {
		slices = append(slices, f.PodSlice(n.Index))
	}
	return InstallOn(n.MTU, 0, slices...)
}

// InstallOn is Install for these parts of the pod ranges.
func InstallOn(mtu, sendMTU int, slices ...netip.Prefix) error {
	c := &config{Type: pluginName, MTU: mtu, SendMTU: sendMTU, Slices: slices, State: NodeState, Capabilities: map[string]bool{"portMappings": true}}
	if err := prepare(context.Background(), c); err != nil {
		return fmt.Errorf("prepare the pod network: %w", err)
	}
	list, err := json.MarshalIndent(map[string]any{"cniVersion": specVersion, "name": "kelp", "plugins": []*config{c}}, "", "  ")
	if err != nil {
		return err
	}
	if err := errors.Join(os.MkdirAll(nodefs.CNIBin, 0o755), os.MkdirAll(nodefs.CNIConfig, 0o755)); err != nil {
		return err
	}
	err = os.Symlink(filepath.Join(nodefs.Bin, pluginName), filepath.Join(nodefs.CNIBin, pluginName))
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	// A restart must not need room on the disk.
	if old, _ := os.ReadFile(nodefs.CNIList); bytes.Equal(old, list) {
		return nil
	}
	return atomicfile.Write(nodefs.CNIList, list, 0o644)
}

func prepare(ctx context.Context, c *config) error {
	for _, slice := range c.Slices {
		// An address that no pod has must not follow the default route out.
		if err := netlink.RouteReplace(&netlink.Route{Dst: netipx.PrefixIPNet(slice), Type: unix.RTN_UNREACHABLE}); err != nil {
			return fmt.Errorf("route %s: %w", slice, err)
		}
	}
	return baseRules().Run(ctx)
}

// baseRules are the rules that hold for every pod. A pod without host ports
// thus starts and stops with no nftables transaction.
func baseRules() *nft.Script {
	s := new(nft.Script)
	chain := func(name, hook string, rules ...string) {
		s.Add("add chain %s %s %s", table, name, hook)
		s.Add("flush chain %s %s", table, name)
		for _, rule := range rules {
			s.Add("add rule %s %s %s", table, name, rule)
		}
	}
	s.Add("add table %s", table)
	for _, v := range []string{"4", "6"} {
		addr := "ipv" + v + "_addr"
		s.Add("add map %s bound%s { type %s . inet_proto . inet_service : %[3]s . inet_service; }", table, v, addr)
		s.Add("add map %s any%s { type inet_proto . inet_service : %s . inet_service; }", table, v, addr)
		s.Add("add set %s hairpin%s { type %s . %[3]s; }", table, v, addr)
	}
	const pods = `"` + nodefs.PodLinkPrefix + `*"`

	// Before connection tracking, which a forged packet must not touch either.
	chain("guard", "{ type filter hook prerouting priority raw; }",
		"iifname != "+pods+" accept",
		"fib saddr . iif oif missing drop",
		"ip daddr 127.0.0.0/8 drop")
	// The components' way to the API server is not tracked, so that it stays open
	// when a pod fills the table or claims its port.
	chain("untracked", "{ type filter hook output priority raw; }",
		fmt.Sprintf("ip daddr 127.0.0.1 tcp sport %d notrack", nodefs.APIPort),
		fmt.Sprintf("ip daddr 127.0.0.1 tcp dport %d notrack", nodefs.APIPort))

	chain("host-ports", "",
		"dnat ip to ip daddr . meta l4proto . th dport map @bound4",
		"meta nfproto ipv4 dnat ip to meta l4proto . th dport map @any4",
		// The kernel cannot route from ::1 to a pod; let the client try 127.0.0.1 next.
		"ip6 saddr ::1 return",
		"dnat ip6 to ip6 daddr . meta l4proto . th dport map @bound6",
		"meta nfproto ipv6 dnat ip6 to meta l4proto . th dport map @any6")
	// After kube-proxy, which is at -100.
	chain("prerouting", "{ type nat hook prerouting priority -90; }", "fib daddr type local jump host-ports")
	chain("output", "{ type nat hook output priority -90; }", "fib daddr type local jump host-ports")
	// Only the clients whose address the pod would take for its own lose it.
	chain("postrouting", "{ type nat hook postrouting priority 110; }",
		"oifname != "+pods+" accept",
		"ip saddr 127.0.0.0/8 masquerade",
		"ip saddr . ip daddr @hairpin4 masquerade",
		"ip6 saddr . ip6 daddr @hairpin6 masquerade")
	return s
}
