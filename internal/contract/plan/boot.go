package plan

import (
	"kelp/internal/sys/mount"
	"kelp/internal/sys/supervise"
	"kelp/internal/sys/wire"
)

// The formats of init's input and output. It writes the components' statuses whenever one changes.
var (
	BootFormat = wire.Format[Boot]{MaxBytes: 256 << 20}
	// RestartFormat may follow Boot any number of times, and names components.
	RestartFormat  = wire.Format[[]string]{MaxBytes: 1 << 10}
	StatusesFormat = wire.Format[[]supervise.Status]{MaxBytes: 64 << 10}
)

// Boot is the message that lets init start the node's components.
type Boot struct {
	Plan     Node     `json:"plan"`
	Settings Settings `json:"settings"`
	Files    Files    `json:"files"`
	// Guarded is filled in by the sandbox.
	Guarded Guarded `json:"guarded"`
}

// Guarded says where the folders that no mount may give away really are, so that init
// can tell a later mount of the host's that leads to one.
type Guarded struct {
	Hidden   []mount.Origin `json:"hidden,omitempty"`
	ReadOnly []mount.Origin `json:"readOnly,omitempty"`
}
