// Command kelp-shim is containerd's runc shim, fitted to a node that has no
// cgroups. containerd starts one for each pod.
package main

import (
	"context"

	"kelp/internal/runtime/shim"
)

func main() { shim.Main(context.Background()) }
