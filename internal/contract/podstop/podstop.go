// Package podstop is what the keeper, init and the node agree on about stopping
// a node's pods: the command that does it, its reports, and the record of when
// the stop began.
package podstop

import (
	"errors"
	"io/fs"
	"os"
	"time"

	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/atomicfile"
	"kelp/internal/sys/wire"
)

// Command is the command of kelp-kube that stops the pods. It prints a Progress
// on a line at each change, and at least once in each Heartbeat. When its input
// ends, it kills the containers that are left.
const Command = "stop-pods"

// Heartbeat is the longest that a working Command stays silent.
const Heartbeat = 5 * time.Second

// DoneFile exists once Command has ended every container.
const DoneFile = nodefs.Run + "/pods-stopped"

// ProgressFormat is that of Command's output.
var ProgressFormat = wire.Format[Progress]{MaxBytes: 1 << 20}

// Progress is how far the stop has come.
type Progress struct {
	// Waiting are the pods that still run.
	Waiting []Pod `json:"waiting,omitempty"`
	// Notes are all that has gone wrong so far.
	Notes []string `json:"notes,omitempty"`
}

// Pod is a pod that is being stopped.
type Pod struct {
	// Name is NAMESPACE/NAME.
	Name         string `json:"name"`
	GraceSeconds int64  `json:"graceSeconds"`
}

// record is a link whose target is the time at which the stop began. A link is
// made whole or not at all, by one caller only, and on a full disk too.
const record = nodefs.Data + "/stop-began"

// Begin records that the node is stopping, unless that is known already. No
// container that ends from t on has finished its work, whatever its exit code.
func Begin(t time.Time) error {
	err := os.Symlink(t.UTC().Format(time.RFC3339Nano), record)
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return atomicfile.SyncDir(nodefs.Data)
}

// Began returns the time that Begin recorded, if there is one.
func Began() (t time.Time, ok bool) {
	text, _ := os.Readlink(record)
	t, err := time.Parse(time.RFC3339Nano, text)
	return t, err == nil
}

// Forget removes the record, once the next start has acted on it.
func Forget() error {
	if err := os.Remove(record); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return atomicfile.SyncDir(nodefs.Data)
}
