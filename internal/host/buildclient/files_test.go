package buildclient

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/moby/buildkit/client"

	"kelp/internal/contract/build"
)

// The builder may be in an intruder's hands, and ask for anything.
func TestTheBuilderGetsOnlyTheContext(t *testing.T) {
	dir := t.TempDir()
	context := filepath.Join(dir, "context")
	if err := os.Mkdir(context, 0o755); err != nil {
		t.Fatal(err)
	}
	for name, text := range map[string]string{"beside": "", "Dockerfile": "FROM scratch", "context/page": "", "context/a.env": "", "context/.dockerignore": "*.env"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if err := errors.Join(os.Symlink(dir, context+"/up"), os.Symlink(".", context+"/same"), os.Symlink("a.env", context+"/alias")); err != nil {
		t.Fatal(err)
	}
	var o client.SolveOpt
	cleanUp, err := addFiles(&o, build.Request{Context: context, Dockerfile: filepath.Join(dir, "Dockerfile")}, func(error) {})
	if t.Cleanup(cleanUp); err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string][]string{"context": {".dockerignore", "alias", "page", "same", "up"}, "dockerfile": {"Dockerfile", "Dockerfile.dockerignore"}} {
		var seen []string
		for _, start := range []string{"/", "..", "up/", "up/beside", "same/a.env"} {
			_ = o.LocalMounts[name].Walk(t.Context(), start, func(path string, _ fs.DirEntry, err error) error {
				if err == nil {
					seen = append(seen, path)
				}
				return nil
			})
		}
		if slices.Sort(seen); !slices.Equal(slices.Compact(seen), want) {
			t.Errorf("the %s shows %q", name, seen)
		}
		for _, path := range []string{"a.env", "./a.env", "/a.env", "x/../a.env", "same/a.env", "alias", "beside", "../beside", "up/beside", "up/context/a.env"} {
			if f, err := o.LocalMounts[name].Open(path); err == nil {
				f.Close()
				t.Errorf("the %s opens %s", name, path)
			}
		}
	}
}
