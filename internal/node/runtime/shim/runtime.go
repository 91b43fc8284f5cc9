package shim

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	runc "github.com/containerd/go-runc"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/nodefs"
)

// Runtime returns the runc or crun at path, with the folder in which it keeps pods' containers.
func Runtime(path string) *runc.Runc {
	return &runc.Runc{Command: path, Root: nodefs.ContainerdState + "/runc/k8s.io"}
}

// run runs one command of the runtime, which dies if the shim does.
func (p *pod) run(verb string, command func(*runc.Runc) error) error {
	// The kernel sends that signal when the parent thread ends, so no other goroutine may end this one.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	r := Runtime(p.runtime)
	r.PdeathSignal = unix.SIGKILL
	if err := command(r); err != nil {
		return fmt.Errorf("OCI runtime %s failed: %w", verb, err)
	}
	return nil
}

// runLogged is run for a command whose output is a container's, so that the cause of a failure is in its log.
func (p *pod) runLogged(verb string, c *container, exec string, command func(*runc.Runc) error) error {
	return p.run(verb, func(r *runc.Runc) error {
		r.Log, r.LogFormat = filepath.Join(c.Bundle, verb+exec+".log"), runc.JSON
		defer func() { _ = os.Remove(r.Log) }()
		err := command(r)
		if err == nil {
			return nil
		}
		text, _ := os.ReadFile(r.Log)
		for line := range bytes.Lines(text) {
			var entry struct{ Level, Msg string }
			if json.Unmarshal(line, &entry) == nil && entry.Level == "error" {
				err = errors.New(strings.TrimSpace(entry.Msg))
			}
		}
		return err
	})
}
