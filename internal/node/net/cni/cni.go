// Package cni connects pods to their node. Each pod gets a veth pair, one
// address of each family from the node's slice, and a host route; there is no
// bridge, and nothing is masqueraded on the way out. Install prepares the
// node, and Main is the plugin that containerd then runs for each pod, so this
// package must stay free of Kubernetes' own.
package cni

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/version"
	"go4.org/netipx"
)

const (
	pluginName  = "kelp-cni"
	specVersion = "1.0.0"
)

// config is the plugin's entry in the network's configuration.
type config struct {
	Type string `json:"type"`
	MTU  int    `json:"mtu"`
	// SendMTU, if set, bounds what a pod sends, while it receives up to MTU.
	SendMTU int `json:"sendMTU,omitempty"`
	// Slices are the node's parts of the pod ranges, one for each family.
	Slices []netip.Prefix `json:"slices"`
	State  State          `json:"state"`

	Capabilities  map[string]bool `json:"capabilities,omitempty"`
	RuntimeConfig struct {
		PortMappings []HostPort `json:"portMappings"`
	} `json:"runtimeConfig,omitzero"`
}

// podArgs is what containerd says about the pod in CNI_ARGS. LoadArgs finds
// the fields by name.
type podArgs struct {
	types.CommonArgs
	K8S_POD_NAMESPACE, K8S_POD_NAME, K8S_POD_UID types.UnmarshallableString //nolint:staticcheck
}

// Main runs the plugin as the CNI specification describes, and exits if it fails.
func Main() {
	skel.PluginMainFuncs(skel.CNIFuncs{Add: command(add), Del: command(del), Check: command(check)},
		version.PluginSupports(specVersion), "kelp's pod network")
}

func command(f func(context.Context, *config, *skel.CmdArgs) error) func(*skel.CmdArgs) error {
	return func(args *skel.CmdArgs) error {
		var c config
		if err := json.Unmarshal(args.StdinData, &c); err != nil {
			return fmt.Errorf("read the network configuration: %w", err)
		}
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		defer cancel()
		return f(ctx, &c, args)
	}
}

// add leaves a failure's remains to del, which the runtime must call then.
func add(ctx context.Context, c *config, args *skel.CmdArgs) error {
	var pod podArgs
	if err := types.LoadArgs(args.Args, &pod); err != nil {
		return err
	}
	a := Attachment{
		Link:      linkName(args.ContainerID),
		Namespace: string(pod.K8S_POD_NAMESPACE),
		Name:      string(pod.K8S_POD_NAME),
		UID:       string(pod.K8S_POD_UID),
		HostPorts: c.RuntimeConfig.PortMappings,
		Created:   time.Now(),
	}
	if _, err := c.State.Attachment(a.Link); err == nil {
		return fmt.Errorf("the sandbox %s is connected already", args.ContainerID)
	}
	var err error
	if a.Addrs, err = c.State.allocate(c.Slices, args.ContainerID, args.IfName); err != nil {
		return err
	}
	if err := c.State.save(a); err != nil {
		return err
	}
	if err := addLink(a, c, args.Netns, args.IfName); err != nil {
		return err
	}
	if len(a.HostPorts) > 0 {
		if err := openHostPorts(ctx, c.State, a); err != nil {
			return fmt.Errorf("open the pod's host ports: %w", err)
		}
	}
	if err := c.State.awaitPolicy(ctx, a.Link); err != nil {
		return err
	}
	return result(a, c, args).Print()
}

func del(ctx context.Context, c *config, args *skel.CmdArgs) error {
	return c.State.detach(ctx, linkName(args.ContainerID), args.ContainerID, args.IfName)
}

// detach removes a link, and frees the addresses that were allocated to id and ifName.
func (s State) detach(ctx context.Context, link, id, ifName string) error {
	a, err := s.Attachment(link)
	if errors.Is(err, fs.ErrNotExist) {
		return s.release(id, ifName)
	} else if err != nil {
		return err
	}
	if err := removeLink(a.Link); err != nil {
		return err
	}
	if len(a.HostPorts) > 0 {
		a.Leaving = true
		if err := errors.Join(s.save(a), syncHostPorts(ctx, s)); err != nil {
			return fmt.Errorf("close the pod's host ports: %w", err)
		}
	}
	// The addresses are free again only when nothing refers to them.
	if err := forgetFlows(a.Addrs); err != nil {
		return err
	}
	if err := s.remove(a.Link); err != nil {
		return err
	}
	return s.release(id, ifName)
}

func check(_ context.Context, c *config, args *skel.CmdArgs) error {
	a, err := c.State.Attachment(linkName(args.ContainerID))
	if err != nil {
		return err
	}
	return checkRoutes(a)
}

func result(a Attachment, c *config, args *skel.CmdArgs) *current.Result {
	r := &current.Result{CNIVersion: specVersion, Interfaces: []*current.Interface{
		{Name: a.Link, Mac: nodeMAC(a).String()},
		{Name: args.IfName, Mac: podMAC(a).String(), Sandbox: args.Netns},
	}}
	for i, addr := range a.Addrs {
		via := net.IP(gateway(c.Slices[i]).AsSlice())
		r.IPs = append(r.IPs, &current.IPConfig{Interface: new(1), Address: *netipx.AddrIPNet(addr), Gateway: via})
		r.Routes = append(r.Routes, &types.Route{Dst: *netipx.PrefixIPNet(netip.PrefixFrom(addr, 0).Masked()), GW: via})
	}
	return r
}
