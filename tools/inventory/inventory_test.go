package main

import (
	"bytes"
	"debug/buildinfo"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	gomodule "golang.org/x/mod/module"
)

func TestVersionsAreThoseThatWereLinked(t *testing.T) {
	got := versions(&buildinfo.BuildInfo{GoVersion: "go1.26.8 X:none", Main: debug.Module{Path: "kelp", Version: "(devel)"}, Deps: []*debug.Module{
		{Path: "k8s.io/api", Version: "v0.0.0", Replace: &debug.Module{Path: "k8s.io/api", Version: "v0.37.3", Sum: "h1:"}},
	}})
	if want := []gomodule.Version{{Path: stdlib, Version: "v1.26.8"}, {Path: "k8s.io/api", Version: "v0.37.3"}}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestLicencesOfAModule(t *testing.T) {
	apache, err := os.ReadFile("../../LICENSE")
	if err != nil {
		t.Fatal(err)
	}
	notices, err := findNotices(fstest.MapFS{
		"LICENSE":             {Data: apache},
		"forked/Copying.txt":  {Data: []byte("other terms")},
		"forked/LICENSE":      {Data: apache},
		"license.go":          {Data: []byte("left out")},
		"a/testdata/LICENSE":  {Data: []byte("left out")},
		"licensed-to-ill.txt": {Data: []byte("left out")},
	})
	if err != nil {
		t.Fatal(err)
	}
	m := module{Version: gomodule.Version{Path: "example.com/m", Version: "v2.0.0+incompatible"}, notices: notices}
	var out bytes.Buffer
	writeLicenses(&out, []module{m})
	for text, want := range map[string]int{"END OF TERMS": 1, "other terms": 1, "example.com/m@": 3, "left out": 0} {
		if got := strings.Count(out.String(), text); got != want {
			t.Errorf("%q is there %d times, want %d", text, got, want)
		}
	}

	c, err := m.component()
	if err != nil || c.PackageURL != "pkg:golang/example.com/m@v2.0.0%2Bincompatible" || (*c.Licenses)[0].License.ID != "Apache-2.0" {
		t.Errorf("got %+v, %v", c, err)
	}
	m.notices = m.notices[1:]
	if _, err := m.component(); err == nil {
		t.Error("a module with no licence of its own was accepted")
	}
}
