package monitor

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/containerd/log"

	"kelp/internal/node/runtime/limits"
	"kelp/internal/sys/atomicfile"
)

const recordName = "monitor.json"

// record is what the next monitor needs to know of a container. It lives in memory, as
// its bundle does, so no later kelp reads it.
type record struct {
	PID     int    `json:"pid"`
	Started uint64 `json:"started"`
	// Sandbox is the ID of the gVisor sandbox that runs the container, if one does.
	Sandbox string        `json:"sandbox,omitempty"`
	Limits  limits.Limits `json:"limits"`
	// CPUs are the cores to which it is confined, or nil if it may use all.
	CPUs     limits.CPUs `json:"cpus,omitempty"`
	OOMKills uint64      `json:"oomKills,omitempty"`
	// User and System are its CPU time so far.
	User   time.Duration `json:"user,omitempty"`
	System time.Duration `json:"system,omitempty"`
}

// isSandbox reports whether c is the first container of a gVisor pod, which stands for the sandbox.
func (c *container) isSandbox() bool { return c.Sandbox == c.id }

func (c *container) save() error {
	data, err := json.Marshal(c.record)
	if err != nil {
		return err
	}
	return atomicfile.Write(filepath.Join(c.bundle, recordName), data, 0o600)
}

// report logs an error, unless it only says that the container's bundle has been removed meanwhile.
func report(ctx context.Context, c *container, err error) {
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		log.G(ctx).WithError(err).Warnf("monitor container %s", c.id)
	}
}

// loadRecords returns the containers that have one, with gVisor's sandboxes first.
func loadRecords(ctx context.Context, bundles string) (all []*container) {
	entries, _ := os.ReadDir(bundles)
	for _, entry := range entries {
		c := &container{id: entry.Name(), bundle: filepath.Join(bundles, entry.Name())}
		data, err := os.ReadFile(filepath.Join(c.bundle, recordName))
		if err == nil {
			err = json.Unmarshal(data, &c.record)
		}
		switch {
		case err != nil:
			report(ctx, c, err)
		case c.isSandbox():
			all = slices.Insert(all, 0, c)
		default:
			all = append(all, c)
		}
	}
	return all
}
