// Command kelp-shim is containerd's runc shim, fitted to a node that has no
// cgroups. containerd starts one for each pod. It also does kelp's part for
// the gVisor shim.
package main

import (
	"context"
	"fmt"
	"os"

	"kelp/internal/node/runtime/gvisor"
	"kelp/internal/node/runtime/shim"
)

func main() {
	ctx := context.Background()
	if len(os.Args) < 2 || os.Args[1] != gvisor.Command {
		shim.Main(ctx)
	} else if err := gvisor.Main(ctx, os.Args[2:], os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
