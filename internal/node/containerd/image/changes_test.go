package image

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/containerd/containerd/v2/core/images"
)

func TestWhatANodeHasMissed(t *testing.T) {
	load := func(time int64) Change { return Change{Stamp: Stamp{Time: time}, Name: "app"} }
	removal := func(time int64) Change { return Change{Stamp: Stamp{Time: time}, Name: "app", Removed: true} }
	for name, c := range map[string]struct {
		theirs, own Change
		has, want   bool
	}{
		"a load before it joined":       {load(5), Change{}, false, true},
		"a later load":                  {load(5), load(4), true, true},
		"a load after a removal":        {load(5), removal(4), false, true},
		"a later removal":               {removal(5), load(4), true, true},
		"a load whose copy it has lost": {load(5), load(5), false, true},
		"an earlier kelp's load":        {load(0), Change{}, false, true},
		"one that it has too":           {load(0), Change{}, true, false},
		"a load that reached it":        {load(5), load(5), true, false},
		"a removal that reached it":     {removal(5), removal(5), false, false},
		"a load before its own":         {load(5), load(6), true, false},
		"a load before its own removal": {load(5), removal(6), false, false},
		"a removal before its own load": {removal(5), load(6), true, false},
	} {
		loaded := []images.Image{{Name: "other"}}
		if c.has {
			loaded = append(loaded, images.Image{Name: "app"})
		}
		if got := c.theirs.follows(c.own, loaded); got != c.want {
			t.Errorf("%s: missed is %t", name, got)
		}
	}
}

func TestAStoredChangeIsRead(t *testing.T) {
	file := filepath.Join(t.TempDir(), "change")
	if err := os.WriteFile(file, []byte(`{"time":1798675200000000000,"local":true,"name":"app","removed":true}`), 0o600); err != nil {
		t.Fatal(err)
	}
	if c := readChange(file); c.Stamp != (Stamp{1798675200000000000, true}) || c.Name != "app" || !c.Removed {
		t.Errorf("it reads as %+v", c)
	}
}
