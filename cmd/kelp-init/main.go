// Command kelp-init is PID 1 of a kelp node.
package main

import (
	"os"

	"kelp/internal/node/boot"
	"kelp/internal/sys/supervise"
)

func main() {
	os.Exit(supervise.Fatal(os.Stderr, boot.Run(os.Stdin, os.Stdout)))
}
