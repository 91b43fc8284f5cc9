// Command kelp-shim is the process that stays with each pod of runc or crun. It also
// runs a build's steps.
package main

import (
	"context"
	"os"

	"kelp/internal/node/runtime/shim"
)

func main() { os.Exit(shim.Main(context.Background(), os.Args)) }
