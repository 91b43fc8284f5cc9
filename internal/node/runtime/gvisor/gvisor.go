// Package gvisor is kelp's half of the gVisor shim. The other half,
// kelp-shim-gvisor, is a separate Go module, so it runs kelp-gvisor to call this
// package. The calls fit a bundle to the node, free a sandbox's IDs, and tell
// containerd what the runtime can do.
package gvisor

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/containerd/containerd/api/types"
	"github.com/containerd/typeurl/v2"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/opencontainers/runtime-spec/specs-go/features"
	"google.golang.org/protobuf/proto"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/runtime/idledger"
)

const (
	// program is the one that runs Main.
	program = "kelp-gvisor"
	// RuntimeType is containerd's name for the runtime.
	RuntimeType = "io.containerd.runsc.v1"
	// TargetAnnotation has the ID of the container whose processes an ephemeral one sees.
	TargetAnnotation = "kelp.target-container"
)

// Main runs one step: info, fit ID BUNDLE, or release ID. In a sandbox, it runs
// follow, with three words for each share, or dial.
func Main(ctx context.Context, args []string, stdout io.Writer) error {
	switch {
	case len(args) == 1 && args[0] == "info":
		return writeInfo(stdout)
	case len(args) == 2 && args[0] == "release":
		// A shim runs in its container's bundle.
		return errors.Join(forgetHolders(ctx, "."), idledger.Ledger(nodefs.IDs).Release(ctx, ownerOf(args[1])))
	case len(args)%3 == 1 && args[0] == "follow":
		return follow(ctx, args[1:], stdout)
	case len(args) == 1 && args[0] == "dial":
		return serveRequests()
	case len(args) == 3 && args[0] == "fit":
		n, err := plan.Load()
		if err != nil {
			return err
		}
		ids, err := idledger.ThisNode()
		if err != nil {
			return err
		}
		if err := restrain(args[2]); err != nil {
			return err
		}
		return fit(ctx, slots{n.Config.GVisor.UserNamespaceAnnotation, ids, n.MoreIDs, nodefs.IDs}, args[1], args[2])
	}
	return fmt.Errorf("this step is for kelp-shim-gvisor to ask: %q", args)
}

// writeInfo claims user namespaces and ID-mapped mounts, without which the
// kubelet refuses hostUsers: false. runsc makes no such mounts, but every mount
// has its owners by the time that runsc sees it.
func writeInfo(w io.Writer) error {
	typeurl.Register(&features.Features{}, "types.containerd.io", "opencontainers/runtime-spec", fmt.Sprint(specs.VersionMajor), "features", "Features")
	claimed, err := typeurl.MarshalAnyToProto(&features.Features{Linux: &features.Linux{
		Namespaces:      []string{string(specs.UserNamespace)},
		MountExtensions: &features.MountExtensions{IDMap: &features.IDMap{Enabled: new(true)}},
	}})
	if err != nil {
		return err
	}
	data, err := proto.Marshal(&types.RuntimeInfo{Name: RuntimeType, Features: claimed})
	if err == nil {
		_, err = w.Write(data)
	}
	return err
}
