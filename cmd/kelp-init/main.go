// Command kelp-init is PID 1 of a kelp node.
package main

import (
	"os"

	"kelp/internal/sandbox/boot"
	"kelp/internal/supervise"
)

func main() {
	os.Exit(supervise.Fatal(os.Stderr, boot.Run(os.Stdin, os.Stdout)))
}
