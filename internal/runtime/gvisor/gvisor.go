// Package gvisor is kelp's half of the gVisor shim. The other half,
// kelp-shim-gvisor, is in a Go module of its own, and runs kelp-shim with Word
// for each step that is here: fitting a bundle to the node, freeing a sandbox's
// IDs, and telling containerd what the runtime can do.
package gvisor

import (
	"context"
	"fmt"
	"io"

	"github.com/containerd/containerd/api/types"
	"github.com/containerd/typeurl/v2"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/opencontainers/runtime-spec/specs-go/features"
	"google.golang.org/protobuf/proto"

	"kelp/internal/layout"
	"kelp/internal/plan"
	"kelp/internal/runtime/idpool"
)

const (
	// Word is the first argument with which kelp-shim runs Main.
	Word = "gvisor"
	// RuntimeType is containerd's name for the runtime.
	RuntimeType = "io.containerd.runsc.v1"
)

// Main runs one step: info, fit ID BUNDLE, or release ID.
func Main(ctx context.Context, args []string, stdout io.Writer) error {
	switch {
	case len(args) == 1 && args[0] == "info":
		return writeInfo(stdout)
	case len(args) == 2 && args[0] == "release":
		return idpool.Ledger(layout.IDs).Release(ctx, ownerOf(args[1]))
	case len(args) == 3 && args[0] == "fit":
		n, err := plan.Load()
		if err != nil {
			return err
		}
		ids, err := idpool.ThisNode()
		if err != nil {
			return err
		}
		return fit(ctx, slots{n.Config.GVisor.UserNamespaceAnnotation, ids, n.MoreIDs, layout.IDs}, args[1], args[2])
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
