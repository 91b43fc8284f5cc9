package scratch

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestOnlyWhatAnEndedCommandMadeIsAbandoned(t *testing.T) {
	temp := t.TempDir()
	want := []string{"Gemfile", "Gemfile.lock", "deleted-mail", "deleted-mail-ARCHIVES", "kelp-notes", "kelp-notes.lock", "trial-ABCDEFGH.lock"}
	for _, name := range want {
		if err := os.WriteFile(filepath.Join(temp, name), nil, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	reserve := func(purpose string) Folder {
		f, err := Reserve(t.Context(), temp, purpose)
		if err := errors.Join(err, os.Mkdir(f.Path, 0o700)); err != nil {
			t.Fatal(err)
		}
		return f
	}
	inUse, killed, cleaned := reserve("in-use"), reserve("killed"), reserve("without-lock")
	defer inUse.Lock.Close()
	if err := errors.Join(killed.Lock.Close(), cleaned.Lock.Close(), os.Remove(cleaned.Lock.Name())); err != nil {
		t.Fatal(err)
	}

	var purposes []string
	for f := range Abandoned(temp) {
		purposes = append(purposes, f.Purpose)
		if err := f.Remove(os.RemoveAll); err != nil {
			t.Error(err)
		}
	}
	if !slices.Equal(purposes, []string{"killed", "without-lock"}) {
		t.Errorf("abandoned: %q", purposes)
	}
	want = append(want, filepath.Base(inUse.Path), filepath.Base(inUse.Lock.Name()))
	slices.Sort(want)
	var left []string
	entries, _ := os.ReadDir(temp)
	for _, entry := range entries {
		left = append(left, entry.Name())
	}
	if !slices.Equal(left, want) {
		t.Errorf("left %q, want %q", left, want)
	}
}
