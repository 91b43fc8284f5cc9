// Command kelp runs a Kubernetes cluster with no privileges.
package main

import (
	"os"

	"kelp/internal/cli"
)

func main() {
	os.Exit(cli.Run(os.Args[1:], cli.Streams{In: os.Stdin, Out: os.Stdout, Err: os.Stderr}))
}
