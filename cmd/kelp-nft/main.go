// kelp-nft stands before the node's nft, whose command line is its arguments.
// kube-proxy sends all its rules as one transaction, which a user namespace
// refuses from a few hundred Services on; kelp-nft then sends it in parts.
package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"syscall"

	"kelp/internal/node/net/nft"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(command []string) error {
	n := len(command)
	if n == 0 {
		return fmt.Errorf("usage: %s NFT [ARGUMENT...]", os.Args[0])
	}
	if n < 3 || command[n-2] != "-f" || command[n-1] != "-" || slices.Contains(command, "--check") || slices.Contains(command, "-c") {
		return syscall.Exec(command[0], command, os.Environ())
	}
	script, err := io.ReadAll(os.Stdin)
	if err != nil {
		return err
	}
	return nft.Feed(context.Background(), command, string(script), os.Stdout)
}
