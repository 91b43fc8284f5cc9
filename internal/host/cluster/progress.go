package cluster

import (
	"fmt"
	"io"
	"sync"
)

// quiet shows no steps.
type quiet struct{ Progress }

func (quiet) Step(string) func() { return func() {} }

// silent shows nothing.
type silent struct{}

func (silent) Step(string) func()                  { return func() {} }
func (silent) Detail(string, func() string) func() { return func() {} }
func (silent) Note(string)                         {}

// logged writes only the notes, a line each.
type logged struct {
	silent
	w io.Writer
}

func (l logged) Note(text string) { _, _ = fmt.Fprintln(l.w, text) }

// unrepeated gives each note once, since the nodes of a host have the same ones.
type unrepeated struct {
	Progress
	said sync.Map
}

func (u *unrepeated) Note(text string) {
	if _, said := u.said.LoadOrStore(text, nil); !said {
		u.Progress.Note(text)
	}
}

// Progress hears how an operation goes.
type Progress interface {
	// Step announces work that has begun. Calling done reports its success.
	Step(name string) (done func())
	// Note says something that the user should know.
	Note(text string)
}
