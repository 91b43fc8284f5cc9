// Command kelp-gvisor does kelp's part for the gVisor shim, which is in another Go module.
package main

import (
	"context"
	"fmt"
	"os"

	"kelp/internal/node/runtime/gvisor"
)

func main() {
	if err := gvisor.Main(context.Background(), os.Args[1:], os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
