package image

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/containerd/containerd/v2/core/images"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/atomicfile"
)

// Each node notes the last load or removal of each name. A node that was away compares
// its notes with a control-plane node's, and repeats what is newer.
const changesFolder = nodefs.Data + "/image-changes"

// keepRemovals is how long a node may be away and still learn of a removal.
const keepRemovals = 90 * 24 * time.Hour

// Stamp is when a load or a removal was asked for. All nodes get the same one.
type Stamp struct {
	// Time is in Unix nanoseconds. It is 0 for an image that an earlier kelp loaded.
	Time int64 `json:"time"`
	// Local is set if it was meant for chosen nodes alone.
	Local bool `json:"local,omitempty"`
}

// Now returns the stamp for a command that begins now.
func Now(local bool) Stamp { return Stamp{time.Now().UnixNano(), local} }

// Change is the last load or removal of a name.
type Change struct {
	Stamp
	Name    string `json:"name"`
	Removed bool   `json:"removed,omitempty"`
	// Target is the loaded image, in what SharedChanges returns.
	Target ocispec.Descriptor `json:"target,omitzero"`
}

func fileFor(dir, name string) string {
	return filepath.Join(dir, fmt.Sprintf("%x", sha256.Sum256([]byte(name))))
}

// record notes a change. A local one counts as later than the last, whatever the hosts' clocks say.
func record(name string, stamp Stamp, removed bool) error {
	if last := lastChange(name); stamp.Local && stamp.Time < last.Time {
		stamp.Time = last.Time + 1
	}
	data, err := json.Marshal(Change{Stamp: stamp, Name: name, Removed: removed})
	if err == nil {
		err = atomicfile.MkdirAll(changesFolder, 0o700)
	}
	if err != nil {
		return err
	}
	return errors.Join(atomicfile.Write(fileFor(changesFolder, name), data, 0o600), os.RemoveAll(fileFor(awaitedFolder, name)))
}

// readChange takes a missing or damaged file for a load by an earlier kelp.
func readChange(file string) (c Change) {
	data, _ := os.ReadFile(file)
	_ = json.Unmarshal(data, &c)
	return c
}

func lastChange(name string) Change { return readChange(fileFor(changesFolder, name)) }

// SharedChanges returns those that were meant for the whole cluster.
func SharedChanges(ctx context.Context) (all []Change, _ error) {
	loaded, err := Loaded(ctx)
	for _, img := range loaded {
		if last := lastChange(img.Name); !last.Local && !last.Removed {
			all = append(all, Change{Stamp: last.Stamp, Name: img.Name, Target: img.Target})
		}
	}
	files, _ := filepath.Glob(changesFolder + "/[0-9a-f]*")
	for _, file := range files {
		if c := readChange(file); c.Removed && time.Since(time.Unix(0, c.Time)) > keepRemovals {
			_ = os.Remove(file) // The next call tries again.
		} else if c.Removed && !c.Local {
			all = append(all, c)
		}
	}
	return all, err
}

// Missed reports whether this node has yet to repeat another node's change.
// loaded are its own images.
func (c Change) Missed(loaded []images.Image) bool { return c.follows(lastChange(c.Name), loaded) }

func (c Change) follows(own Change, loaded []images.Image) bool {
	has := slices.ContainsFunc(loaded, func(img images.Image) bool { return img.Name == c.Name })
	if c.Time != own.Time {
		return c.Time > own.Time
	}
	return !c.Removed && !own.Removed && !has // It has lost its copy, or an earlier kelp loaded it.
}
