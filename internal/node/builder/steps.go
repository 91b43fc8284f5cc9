package builder

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/containerd/containerd/v2/pkg/netns"
	"github.com/containerd/containerd/v2/pkg/oci"
	cni "github.com/containerd/go-cni"
	cnins "github.com/containernetworking/plugins/pkg/ns"
	"github.com/moby/buildkit/executor"
	buildoci "github.com/moby/buildkit/executor/oci"
	resources "github.com/moby/buildkit/executor/resources/types"
	"github.com/moby/buildkit/executor/runcexecutor"
	"github.com/moby/buildkit/solver/pb"
	"github.com/moby/buildkit/util/network"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
)

const (
	bundles    = nodefs.BuilderRun + "/steps"
	namespaces = nodefs.BuilderRun + "/netns"
)

// newExecutor runs steps through package step. None gets the node's own network.
func newExecutor(ctx context.Context, n *plan.Node) (executor.Executor, map[pb.NetMode]network.Provider, error) {
	if err := os.Symlink(nodefs.Bin+"/kelp-shim", nodefs.StepRunner); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, nil, err
	}
	plugin, err := cni.New(cni.WithPluginDir([]string{nodefs.Bin}), cni.WithInterfacePrefix("eth"), cni.WithConfListFile(nodefs.CNIList))
	if err != nil {
		return nil, nil, fmt.Errorf("find the pods' network: %w", err)
	}
	endOldSteps(ctx, plugin)
	networks := map[pb.NetMode]network.Provider{pb.NetMode_UNSET: podNetwork{plugin}, pb.NetMode_NONE: network.NewNoneProvider()}
	options := runcexecutor.Opt{Root: bundles, CommandCandidates: []string{nodefs.StepRunner}, Rootless: true}
	// Another kind of cluster has its own DNS, and there steps use the node's.
	if !n.Role.IsMixed() {
		options.DNS = &buildoci.DNSConfig{Nameservers: []string{n.Addresses.IPv4.DNSService().String()}}
	}
	steps, err := runcexecutor.New(options, networks)
	return steps, networks, err
}

// endOldSteps removes, as far as it can, what a builder that was killed has left.
func endOldSteps(ctx context.Context, plugin cni.CNI) {
	roots, _ := filepath.Glob(bundles + "/*/rootfs")
	for _, root := range roots {
		_ = exec.CommandContext(ctx, nodefs.StepRunner, "delete", "--force", filepath.Base(filepath.Dir(root))).Run()
		_ = unix.Unmount(root, unix.MNT_DETACH)
		if os.Remove(root) == nil {
			_ = os.RemoveAll(filepath.Dir(root))
		}
	}
	paths, _ := filepath.Glob(namespaces + "/*")
	for _, path := range paths {
		_ = stepNetwork{plugin, netns.LoadNetNS(path)}.Close()
	}
}

// podNetwork connects each step as the node connects a pod.
type podNetwork struct{ plugin cni.CNI }

func (podNetwork) Close() error { return nil }

func (p podNetwork) New(ctx context.Context, _ string, _ network.NamespaceOptions) (network.Namespace, error) {
	ns, err := netns.NewNetNS(namespaces)
	if err != nil {
		return nil, err
	}
	s := stepNetwork{p.plugin, ns}
	if _, err := p.plugin.Setup(ctx, filepath.Base(ns.GetPath()), ns.GetPath()); err != nil {
		return nil, errors.Join(err, s.Close())
	} else if err := ns.Do(loopbackUp); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func loopbackUp(cnins.NetNS) error {
	lo, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	return netlink.LinkSetUp(lo)
}

type stepNetwork struct {
	plugin cni.CNI
	ns     *netns.NetNS
}

func (s stepNetwork) Set(spec *specs.Spec) error {
	return oci.WithLinuxNamespace(specs.LinuxNamespace{Type: specs.NetworkNamespace, Path: s.ns.GetPath()})(context.Background(), nil, nil, spec)
}

func (stepNetwork) Sample() (*resources.NetworkSample, error) { return nil, nil }

func (s stepNetwork) Close() error {
	return errors.Join(s.plugin.Remove(context.Background(), filepath.Base(s.ns.GetPath()), s.ns.GetPath()), s.ns.Remove())
}
