package atomicfile

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

func TestStreamRemovesOnlyWhatAKilledOneLeft(t *testing.T) {
	dir := t.TempDir()
	target, busy, users := filepath.Join(dir, "target"), filepath.Join(dir, partial+"BUSY"), filepath.Join(dir, ".partial-notes")
	for _, path := range []string{target, busy, users, filepath.Join(dir, partial+"LEFT")} {
		if err := os.WriteFile(path, []byte("old"), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	held, err := os.Open(busy)
	if err != nil {
		t.Fatal(err)
	}
	defer held.Close()
	if err := unix.Flock(int(held.Fd()), unix.LOCK_EX); err != nil {
		t.Fatal(err)
	}
	for _, step := range []struct {
		failure error
		want    string
	}{{errors.New("no room"), "old"}, {nil, "new"}} {
		err := Stream(target, 0o600, func(w io.Writer) error {
			_, err := io.WriteString(w, "new")
			return errors.Join(err, step.failure)
		})
		text, _ := os.ReadFile(target)
		left, _ := filepath.Glob(dir + "/*")
		if !errors.Is(err, step.failure) || string(text) != step.want || !slices.Equal(left, []string{busy, users, target}) {
			t.Errorf("got %v and %q, want %v and %q; the folder has %v", err, text, step.failure, step.want, left)
		}
	}
}
