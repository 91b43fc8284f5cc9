package shim

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	runc "github.com/containerd/go-runc"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/nodefs"
)

// Runtime returns the runc or crun at path, with the folder in which it keeps pods' containers.
func Runtime(path string) *runc.Runc {
	return &runc.Runc{Command: path, Root: nodefs.ContainerdState + "/runc/k8s.io"}
}

// run runs one command of the runtime. The runtime's own output may be the container's,
// so the cause of a failure comes from its log.
func (p *pod) run(verb string, c *container, exec string, command func(*runc.Runc) error) error {
	r := Runtime(p.runtime)
	r.Log, r.LogFormat, r.PdeathSignal = filepath.Join(c.Bundle, verb+exec+".log"), runc.JSON, unix.SIGKILL
	defer os.Remove(r.Log)
	err := command(r)
	if err == nil {
		return nil
	}
	cause := err.Error()
	text, _ := os.ReadFile(r.Log)
	for line := range bytes.Lines(text) {
		var entry struct{ Level, Msg string }
		if json.Unmarshal(line, &entry) == nil && entry.Level == "error" {
			cause = strings.TrimSpace(entry.Msg)
		}
	}
	return fmt.Errorf("OCI runtime %s failed: %s", verb, cause)
}
