// Package cnitest gives tests a node's network without a cluster: the test
// binary runs again in namespaces of its own, and pods are bare network
// namespaces that the real plugin connects.
package cnitest

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/net/cni"
	"kelp/test/leaks"
)

// Plan is the node's plan.
var Plan = &plan.Node{Name: "node", Index: 1, MTU: 65520, Addresses: addrs.Plan{
	DualStack: true,
	IPv4:      addrs.Family{Pods: netip.MustParsePrefix("10.1.0.0/16"), Services: netip.MustParsePrefix("10.2.0.0/16"), Nodes: netip.MustParsePrefix("10.3.0.0/24")},
	IPv6:      addrs.Family{Pods: netip.MustParsePrefix("fd00:1::/48"), Services: netip.MustParsePrefix("fd00:2::/112"), Nodes: netip.MustParsePrefix("fd00:3::/112")},
}}

// Node is the test's own network namespace, and Outside is the one behind its
// eth0, which has the gateway's addresses.
var Node, Outside *Host

const (
	insideEnv = "KELP_CNITEST_INSIDE"
	pluginDir = "/run/plugins"
)

// Main is the TestMain of a package that uses this one.
func Main(m *testing.M) {
	var err error
	switch {
	case os.Getenv("CNI_COMMAND") != "":
		cni.Main()
	case os.Getenv(insideEnv) == "":
		cmd := exec.Command(os.Args[0], os.Args[1:]...)
		cmd.Env = append(os.Environ(), insideEnv+"=1", "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		cmd.SysProcAttr = newUser(unix.CLONE_NEWNET | unix.CLONE_NEWNS)
		err = cmd.Run()
	default:
		if err = buildNode(); err == nil {
			leaks.Main(m)
		}
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func newUser(flags uintptr) *syscall.SysProcAttr {
	return &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER | flags,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
	}
}

func buildNode() error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	for _, dir := range []string{"/run", "/opt", "/etc"} {
		if err := unix.Mount("tmpfs", dir, "tmpfs", 0, ""); err != nil {
			return fmt.Errorf("mount %s: %w", dir, err)
		}
	}
	if err := errors.Join(os.Mkdir(pluginDir, 0o755), os.Symlink(self, pluginDir+"/kelp-cni")); err != nil {
		return err
	}
	own, err := netns.Get()
	if err != nil {
		return err
	}
	Node = &Host{ns: own}
	if Outside, err = newHost(); err != nil {
		return err
	}
	node := []string{"link set lo up", "link add eth0 up type veth peer name eth0 netns " + Outside.Path()}
	outside := []string{"link set eth0 up"}
	for _, f := range Plan.Addresses.Families() {
		ip, flags := f.Node(Plan.Index), ""
		if ip.Is6() {
			flags = "nodad"
		}
		Node.Addrs, Outside.Addrs = append(Node.Addrs, ip), append(Outside.Addrs, f.Gateway())
		node = append(node,
			fmt.Sprintf("addr add %s dev lo", f.DNS()),
			fmt.Sprintf("addr add %s/%d dev eth0 %s", ip, f.Nodes.Bits(), flags),
			fmt.Sprintf("route add default via %s", f.Gateway()))
		outside = append(outside,
			fmt.Sprintf("addr add %s/%d dev eth0 %s", f.Gateway(), f.Nodes.Bits(), flags),
			fmt.Sprintf("route add %s via %s", f.Pods, ip))
	}
	for name, value := range map[string]string{"ipv4/ip_forward": "1", "ipv6/conf/all/forwarding": "1", "ipv6/conf/default/accept_dad": "0"} {
		if err := os.WriteFile("/proc/sys/net/"+name, []byte(value), 0); err != nil {
			return err
		}
	}
	return errors.Join(Node.IP(node...), Outside.IP(outside...), cni.Install(Plan))
}

// Host is a network namespace.
type Host struct {
	// Addrs are its IPv4 and its IPv6 address.
	Addrs []netip.Addr
	ns    netns.NsHandle
}

// newHost makes a namespace that belongs to a nested user namespace, as that
// of a pod with hostUsers: false does.
func newHost() (*Host, error) {
	cmd := exec.Command("cat")
	cmd.SysProcAttr = newUser(unix.CLONE_NEWNET)
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	ns, err := netns.GetFromPid(cmd.Process.Pid)
	if err := errors.Join(err, stdin.Close(), cmd.Wait()); err != nil {
		return nil, err
	}
	h := &Host{ns: ns}
	return h, h.IP("link set lo up")
}

// Path names the namespace.
func (h *Host) Path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), int(h.ns)) }

// Do runs f in the namespace.
func (h *Host) Do(f func() error) error {
	runtime.LockOSThread()
	if err := netns.Set(h.ns); err != nil {
		return err
	}
	err := f()
	if err := netns.Set(Node.ns); err != nil {
		return err
	}
	runtime.UnlockOSThread()
	return err
}

// IP runs commands of ip(8) in the namespace, and waits until the addresses
// that they add can be used.
func (h *Host) IP(commands ...string) error {
	return h.Do(func() error {
		for _, c := range commands {
			if out, err := exec.Command("ip", strings.Fields(c)...).CombinedOutput(); err != nil {
				return fmt.Errorf("ip %s: %w: %s", c, err, out)
			}
		}
		for deadline := time.Now().Add(Patience); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
			if out, err := exec.Command("ip", "-6", "address", "show", "scope", "global", "tentative").Output(); err != nil || len(out) == 0 {
				return err
			}
		}
		return errors.New("an IPv6 address stays tentative")
	})
}

// Pod is a Host that the plugin connects.
type Pod struct {
	*Host
	call *libcni.RuntimeConf
}

// NewPod makes a pod that is not yet connected. Its UID is its name.
func NewPod(t *testing.T, namespace, name string, ports ...cni.HostPort) *Pod {
	t.Helper()
	h, err := newHost()
	if err != nil {
		t.Fatal(err)
	}
	p := &Pod{h, &libcni.RuntimeConf{
		ContainerID: namespace + "." + name, NetNS: h.Path(), IfName: "eth0",
		Args:           [][2]string{{"IgnoreUnknown", "1"}, {"K8S_POD_NAMESPACE", namespace}, {"K8S_POD_NAME", name}, {"K8S_POD_UID", name}},
		CapabilityArgs: map[string]any{"portMappings": ports},
	}}
	t.Cleanup(func() {
		if err := errors.Join(p.Del(), h.ns.Close()); err != nil {
			t.Error(err)
		}
	})
	return p
}

// StartPod makes a pod and connects it.
func StartPod(t *testing.T, namespace, name string, ports ...cni.HostPort) *Pod {
	t.Helper()
	p := NewPod(t, namespace, name, ports...)
	if err := p.Add(); err != nil {
		t.Fatal(err)
	}
	return p
}

func (p *Pod) run(f func(*libcni.CNIConfig, context.Context, *libcni.NetworkConfigList, *libcni.RuntimeConf) error) error {
	list, err := libcni.LoadNetworkConf(nodefs.CNIConfig, "kelp")
	if err != nil {
		return err
	}
	return f(libcni.NewCNIConfigWithCacheDir([]string{pluginDir}, filepath.Join(pluginDir, "cache"), nil), context.Background(), list, p.call)
}

// Add runs the plugin's ADD.
func (p *Pod) Add() error {
	return p.run(func(c *libcni.CNIConfig, ctx context.Context, list *libcni.NetworkConfigList, call *libcni.RuntimeConf) error {
		r, err := c.AddNetworkList(ctx, list, call)
		if err != nil {
			return err
		}
		for _, ip := range r.(*current.Result).IPs {
			p.Addrs = append(p.Addrs, netip.MustParseAddr(ip.Address.IP.String()))
		}
		return nil
	})
}

// Check runs the plugin's CHECK.
func (p *Pod) Check() error { return p.run((*libcni.CNIConfig).CheckNetworkList) }

// Del runs the plugin's DEL.
func (p *Pod) Del() error { return p.run((*libcni.CNIConfig).DelNetworkList) }
