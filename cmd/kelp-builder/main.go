// Command kelp-builder is everything in kelp that links BuildKit: the builder in the
// node, and its client on the host. Its first argument says which part it is.
package main

import (
	"context"
	"fmt"
	"os"

	"kelp/internal/contract/build"
	"kelp/internal/host/buildclient"
	"kelp/internal/node/builder"
	"kelp/internal/sys/supervise"
)

func main() {
	ctx, args := context.Background(), append(os.Args[1:], "")
	err := fmt.Errorf("unknown command %q; this program is started by kelp build", args[0])
	switch args[0] {
	case build.ClientCommand:
		os.Exit(buildclient.Main(ctx))
	case build.ConnectCommand:
		err = builder.Connect(ctx, os.Stdin, os.Stdout)
	case builder.ServeCommand:
		err = builder.Serve(ctx, os.Args[2:])
	}
	os.Exit(supervise.Fatal(os.Stderr, err))
}
