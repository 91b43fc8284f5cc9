package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/containerd/containerd/sys/reaper"
)

// helperCommand is the command line that asks kelp-gvisor, which lies beside this
// program, for one step.
func helperCommand(args ...string) []string {
	return append([]string{filepath.Join(filepath.Dir(os.Args[0]), "kelp-gvisor")}, args...)
}

// runHelper runs one step. Its error is what the helper printed.
func runHelper(args ...string) error {
	var message strings.Builder
	argv := helperCommand(args...)
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Stderr = &message
	// A shim's reaper takes the exit status of every child.
	exits, err := reaper.Default.Start(cmd)
	if err != nil {
		return err
	}
	status, err := reaper.Default.Wait(cmd, exits)
	if err != nil || status == 0 {
		return err
	}
	return errors.New(cmp.Or(strings.TrimSpace(message.String()), fmt.Sprintf("%s ended with status %d", cmd, status)))
}
