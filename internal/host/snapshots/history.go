// Package snapshots keeps the history of a node's snapshots on the host. It says when the
// schedule wants the next one, and which of the old ones may go.
package snapshots

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"slices"
	"time"

	"github.com/robfig/cron/v3"

	"kelp/internal/host/state"
	"kelp/internal/sys/atomicfile"
	"kelp/internal/sys/lockfile"
)

// Cause is why a snapshot was saved.
type Cause string

// The causes.
const (
	Command  Cause = "command"
	Schedule Cause = "schedule"
	Upgrade  Cause = "upgrade"
)

// Saved is a snapshot that this node has saved.
type Saved struct {
	File  string    `json:"file"`
	Time  time.Time `json:"time"`
	Cause Cause     `json:"cause"`
	Bytes int64     `json:"bytes,omitempty"`
	// Modified and Bytes tell the file from another of its name.
	Modified time.Time `json:"modified,omitzero"`
	// Lacks names the nodes that should be in it, and are not.
	Lacks []string `json:"lacks,omitempty"`
}

// NewSaved describes a file that has just been written.
func NewSaved(file string, cause Cause, lacks []string) Saved {
	s := Saved{File: file, Time: time.Now().UTC().Truncate(time.Second), Cause: cause, Lacks: lacks}
	if info, err := os.Lstat(file); err == nil {
		s.Bytes, s.Modified = info.Size(), info.ModTime().UTC()
	}
	return s
}

// IsThere reports whether the file is still the one that was saved.
func (s Saved) IsThere() bool {
	info, err := os.Lstat(s.File)
	// Some file systems round the time once it has left their cache.
	return err == nil && info.Mode().IsRegular() && info.Size() == s.Bytes && info.ModTime().Unix() == s.Modified.Unix()
}

// Failure is a snapshot that kelp could not save by itself.
type Failure struct {
	Time  time.Time `json:"time"`
	Cause Cause     `json:"cause"`
	Error string    `json:"error"`
	// Tries counts the failures in a row.
	Tries int `json:"tries"`
}

// History is the content of a node's file. The zero History is that of a new node.
type History struct {
	Last *Saved `json:"last,omitempty"`
	// Failed stays until a snapshot with the same cause succeeds.
	Failed *Failure `json:"failed,omitempty"`
	// Since is when the schedule last ran, or was first set.
	Since time.Time `json:"since,omitzero"`
	// Scheduled are the only files that kelp may delete, the oldest first.
	Scheduled []Saved `json:"scheduled,omitempty"`
	// BeforeUpgrade is the last one with that cause, and StoredData tells the data
	// that it has from any later data.
	BeforeUpgrade *Saved `json:"beforeUpgrade,omitempty"`
	StoredData    string `json:"storedData,omitempty"`
}

// Load reads the history. If that is damaged, the old snapshots become the user's own.
func Load(c state.Cluster) History {
	var h History
	if data, err := os.ReadFile(c.SnapshotHistory()); err != nil || json.Unmarshal(data, &h) != nil {
		return History{}
	}
	return h
}

// Update edits the history under a lock, since the keeper and commands both do.
func Update(ctx context.Context, c state.Cluster, edit func(*History)) error {
	lock, err := lockfile.Wait(ctx, c.SnapshotHistory()+".lock", lockfile.Exclusive)
	if err != nil {
		return err
	}
	defer lock.Close()
	h := Load(c)
	edit(&h)
	data, err := json.MarshalIndent(h, "", "  ")
	if err != nil {
		return err
	}
	return atomicfile.Write(c.SnapshotHistory(), append(data, '\n'), 0o600)
}

// Add notes a snapshot.
func (h *History) Add(s Saved) {
	h.Last = &s
	if s.Cause == Schedule {
		h.Scheduled, h.Since = append(h.Scheduled, s), s.Time
	}
	if h.Failed != nil && h.Failed.Cause == s.Cause && (len(s.Lacks) == 0 || s.Cause != Schedule) {
		h.Failed = nil
	}
}

// Fail notes a failure.
func (h *History) Fail(cause Cause, err error, now time.Time) {
	f := Failure{Time: now.UTC().Truncate(time.Second), Cause: cause, Error: err.Error(), Tries: 1}
	if h.Failed != nil && h.Failed.Cause == cause {
		f.Tries += h.Failed.Tries
	}
	if h.Failed = &f; cause == Schedule {
		h.Since = f.Time
	}
}

// Retry is the wait after a first failure. Each further one is four times as long.
const Retry = 2 * time.Minute

// Due is when the schedule wants the next snapshot. It is in the past if the host
// was off or asleep at that time, and one snapshot makes up for all that were missed.
func (h History) Due(times cron.Schedule) time.Time {
	due := times.Next(h.Since.Local())
	if f := h.Failed; f != nil && f.Cause == Schedule {
		if again := h.Since.Add(Retry << (2 * min(max(f.Tries-1, 0), 8))); again.Before(due) {
			return again
		}
	}
	return due
}

// Prune deletes the scheduled snapshots that are beyond keep. One that lacks a node
// never takes the place of a whole one. A file that has changed is no longer kelp's.
func (h *History) Prune(keep int) error {
	var kept []Saved
	var errs []error
	whole := 0
	for _, s := range slices.Backward(h.Scheduled) {
		if !s.IsThere() {
			continue
		}
		if len(s.Lacks) == 0 && whole >= keep || len(s.Lacks) > 0 && len(kept) >= keep {
			err := os.Remove(s.File)
			if err == nil || errors.Is(err, fs.ErrNotExist) {
				continue
			}
			errs = append(errs, err)
		}
		if kept = append(kept, s); len(s.Lacks) == 0 {
			whole++
		}
	}
	slices.Reverse(kept)
	h.Scheduled = kept
	return errors.Join(errs...)
}
