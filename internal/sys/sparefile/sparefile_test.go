package sparefile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestARecordOutlastsDamageToOneCopy(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "records")
	path, want := filepath.Join(dir, "a-1"), []int{12288, 2048}
	for name, damage := range map[string]func(string) error{
		"empty":   func(path string) error { return os.Truncate(path, 0) },
		"short":   func(path string) error { return os.Truncate(path, 4) },
		"missing": os.Remove,
	} {
		for _, file := range []string{path, spareOf(path)} {
			if err := errors.Join(Write(path, want), damage(file)); err != nil {
				t.Fatal(err)
			}
			var got []int
			paths, err := Glob(dir, "[^.]*-*")
			if err := errors.Join(err, Read(path, &got)); err != nil || !slices.Equal(got, want) || !slices.Equal(paths, []string{path}) {
				t.Errorf("with %s %s: read %v from %q, %v", file, name, got, paths, err)
			}
		}
	}
	if err := errors.Join(Write(path, want), Remove(path)); err != nil {
		t.Fatal(err)
	}
	if err := Read(path, new([]int)); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a removed record: %v", err)
	}
}
