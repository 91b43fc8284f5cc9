// Command kelp-shim-gvisor is gVisor's containerd shim, fitted to a rootless
// node. containerd starts one for each container.
//
// gVisor builds only with older versions of containerd and of the OCI types
// than the rest of kelp, so it has a Go module of its own, which cannot import
// kelp's. What needs kelp's code is asked of kelp-gvisor, in package
// kelp/internal/node/runtime/gvisor.
package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"syscall"

	"github.com/containerd/containerd/runtime/v2/shim"
	gvisor "gvisor.dev/gvisor/pkg/shim/v1"
)

const runtimeType = "io.containerd.runsc.v1"

func main() {
	// This version of the shim library is older than the flag.
	if slices.Contains(os.Args[1:], "-info") {
		argv := helperCommand("info")
		fmt.Fprintln(os.Stderr, syscall.Exec(argv[0], argv, os.Environ()))
		os.Exit(1)
	}
	shim.Run(runtimeType, func(ctx context.Context, id string, events shim.Publisher, stop func()) (shim.Shim, error) {
		upstream, err := gvisor.New(ctx, id, publisher{events}, stop)
		return &service{Shim: upstream, helper: runHelper, events: events, oomKills: podOOMKills}, err
	})
}
