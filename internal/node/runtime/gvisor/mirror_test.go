package gvisor

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestMirrorFollowsTheKubeletAndKeepsMountPoints(t *testing.T) {
	from, to := t.TempDir(), t.TempDir()
	update := func(version, file string, want ...string) {
		t.Helper()
		path := filepath.Join(from, version, file)
		if err := errors.Join(
			os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(version), 0o400),
			os.RemoveAll(filepath.Join(from, dataLink)), os.Symlink(version, filepath.Join(from, dataLink)),
			mirror(from, to), os.MkdirAll(to+"/mount-point", 0o755),
		); err != nil {
			t.Fatal(err)
		}
		var names []string
		entries, _ := os.ReadDir(to)
		for _, entry := range entries {
			names = append(names, entry.Name())
		}
		text, _ := os.ReadFile(filepath.Join(to, file))
		if info, err := os.Stat(filepath.Join(to, file)); err != nil || info.Mode() != 0o400 || string(text) != version || !slices.Equal(names, want) {
			t.Fatalf("%s has %q (%v), beside %q; want %q", file, text, err, names, want)
		}
	}
	update("..1", "key", "..1", dataLink, "key", "mount-point")
	update("..2", "folder/key", "..2", dataLink, "folder", "mount-point")
}
