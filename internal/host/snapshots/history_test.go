package snapshots

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"kelp/internal/contract/config"
)

func TestDue(t *testing.T) {
	at := func(day, hour, minute int) time.Time { return time.Date(2030, 1, day, hour, minute, 0, 0, time.Local) }
	times, err := config.Snapshots{Schedule: "0 3 * * *"}.Times()
	if err != nil {
		t.Fatal(err)
	}
	var h History
	want := func(when string, due time.Time) {
		t.Helper()
		if got := h.Due(times); !got.Equal(due) {
			t.Errorf("%s, it is due at %v, want %v", when, got, due)
		}
	}
	h.Since = at(1, 12, 0).UTC()
	want("once it is set, and however long the host is off", at(2, 3, 0))
	h.Add(Saved{Cause: Command, Time: at(9, 8, 0)})
	want("after the user's own snapshot", at(2, 3, 0))
	h.Add(Saved{Cause: Schedule, Time: at(9, 9, 0)})
	want("after one has made up for a week", at(10, 3, 0))
	h.Fail(Schedule, errors.New("full"), at(10, 3, 0))
	want("after a failure", at(10, 3, 2))
	h.Add(Saved{Cause: Schedule, Time: at(10, 3, 2), Lacks: []string{"worker"}})
	h.Fail(Schedule, errors.New("no worker"), at(10, 3, 2))
	want("after a second", at(10, 3, 10))
	for range 100 {
		h.Fail(Schedule, errors.New("full"), at(10, 4, 0))
	}
	want("after many", at(11, 3, 0))
	if h.Add(Saved{Cause: Command}); h.Failed == nil {
		t.Error("the user's own snapshot hides the schedule's failure")
	}
	if h.Add(Saved{Cause: Schedule, Time: at(11, 3, 0)}); h.Failed != nil {
		t.Error("the failure outlasts a success")
	}
}

func TestPruneDeletesOnlyItsOwn(t *testing.T) {
	dir := t.TempDir()
	write := func(name, content string) string {
		file := filepath.Join(dir, name)
		if err := os.WriteFile(file, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		return file
	}
	var h History
	save := func(name, left string, lacks ...string) {
		t.Helper()
		h.Add(NewSaved(write(name, "snapshot"), Schedule, lacks))
		err := h.Prune(2)
		files, _ := filepath.Glob(dir + "/*")
		if got := strings.ReplaceAll(strings.Join(files, " "), dir+"/", ""); got != left || err != nil {
			t.Errorf("after %s, the folder has %s, want %s: %v", name, got, left, err)
		}
	}
	h.Add(NewSaved(write("0", "the user's"), Command, nil))
	save("a", "0 a")
	save("b", "0 a b")
	save("c", "0 b c")
	write("b", "the user has replaced it")
	save("d", "0 b c d")
	save("e", "0 b c d e", "worker")
	save("f", "0 b c d e f", "worker")
	save("g", "0 b c d f g", "worker")
	save("h", "0 b d g h")
	save("i", "0 b h i")
}
