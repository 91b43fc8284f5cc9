// Command kelp runs a Kubernetes cluster with no privileges.
package main

import (
	"os"
	"runtime"

	"kelp/internal/cli"
)

// kelp moves threads into other namespaces and lets them end there. The first
// thread cannot end, and /proc/self speaks of it, so main keeps it for itself.
func init() { runtime.LockOSThread() }

func main() {
	os.Exit(cli.Run(os.Args[1:], cli.Streams{In: os.Stdin, Out: os.Stdout, Err: os.Stderr}))
}
