package plan

import (
	"io"
	"slices"
	"sync"

	"kelp/internal/contract/config"
	"kelp/internal/contract/registries"
	"kelp/internal/sys/wire"
)

// Settings are what can change while a node runs. They hold secrets, and so are
// kept only in memory.
type Settings struct {
	// Revision is 1 at a node's start, and its keeper raises it with each change.
	Revision int `json:"revision"`
	// Config has only the fields of config.Config.Live.
	Config config.Config `json:"config"`
	// Registries are Config.Images with the files that it names, and the proxy.
	Registries registries.Settings `json:"registries"`
	// Search has the domains in which the host looks up short names.
	Search []string `json:"search,omitempty"`
}

// Changed names the settings that differ in next.
func (s Settings) Changed(next Settings) []string {
	names := append(config.Changed(s.Config, next.Config), s.Registries.Changed(next.Registries)...)
	if !slices.Equal(s.Search, next.Search) {
		names = append(names, "the host's search domains")
	}
	return names
}

// Step says what to do with the settings of a Change.
type Step string

const (
	// Check changes nothing. It fails if Apply would, as far as can be told.
	Check Step = "check"
	// Apply puts them in force, or else fails and leaves the old ones.
	Apply Step = "apply"
	// Revert puts back settings that were in force, even if some no longer work.
	Revert Step = "revert"
)

// Change is what the keeper asks of a part.
type Change struct {
	Step     Step     `json:"step"`
	Settings Settings `json:"settings"`
}

// Ack is a part's answer to a Change.
type Ack struct {
	Revision int `json:"revision"`
	// Failure is empty if the part has done as asked.
	Failure string `json:"failure,omitempty"`
}

// ChangeCall carries a Change from the keeper to a process.
var ChangeCall = wire.Call[Change, Ack]{
	Request: wire.Format[Change]{MaxBytes: 256 << 20},
	Reply:   wire.Format[Ack]{MaxBytes: 64 << 10},
}

// Follower is a process's end of ChangeCall.
type Follower struct {
	// Handle is called for one change at a time.
	Handle func(Change) error

	mu     sync.Mutex
	newest int
}

// Take acts on a change, unless a later one has overtaken it. That happens when
// the keeper has given up on a process that was held up.
func (f *Follower) Take(c Change) Ack {
	f.mu.Lock()
	defer f.mu.Unlock()
	if c.Settings.Revision < f.newest {
		return Ack{Revision: f.newest}
	} else if c.Step != Check {
		f.newest = c.Settings.Revision
	}
	ack := Ack{Revision: c.Settings.Revision}
	if err := f.Handle(c); err != nil {
		ack.Failure = err.Error()
	}
	return ack
}

// Answer serves one connection from the keeper.
func (f *Follower) Answer(conn io.ReadWriter) {
	// If this fails the keeper has stopped waiting, and takes the change back.
	_ = ChangeCall.Answer(conn, func(c Change) (Ack, error) { return f.Take(c), nil })
}
