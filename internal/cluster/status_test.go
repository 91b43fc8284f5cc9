package cluster

import (
	"errors"
	"maps"
	"os"
	"testing"

	"kelp/internal/config"
	"kelp/internal/keeper"
	"kelp/internal/state"
)

func TestListAndInspectFindTheSameSiblings(t *testing.T) {
	home := state.Home(t.TempDir())
	for name, joined := range map[string]*state.Joined{"a": nil, "a-2": {Parent: "a"}, "a-3": {Parent: "a"}, "b": {}, "c-2": {Parent: "c"}} {
		c := state.Cluster{Home: home, Name: name}
		record, err := decide(c, nil, config.Config{}, usualHost(), nil)
		record.Joined = joined
		if err := errors.Join(err, os.MkdirAll(c.Dir(), 0o700), c.Save(&record)); err != nil {
			t.Fatal(err)
		}
	}
	want := map[string]map[string]keeper.State{"a": {"a-2": keeper.Stopped, "a-3": keeper.Stopped}}
	list, err := List(t.Context(), home)
	if err != nil || len(list) != 5 {
		t.Fatal(list, err)
	}
	for _, listed := range list {
		alone, err := Inspect(t.Context(), state.Cluster{Home: home, Name: listed.Name})
		if err != nil || !maps.Equal(listed.Siblings, want[listed.Name]) || !maps.Equal(alone.Siblings, want[listed.Name]) {
			t.Errorf("%s has %v in the list and %v alone: %v", listed.Name, listed.Siblings, alone.Siblings, err)
		}
	}
}

func TestAdviceNeverActsOnAnotherCluster(t *testing.T) {
	c := state.Cluster{Home: state.Home(t.TempDir()), Name: DefaultName}
	for chosen, want := range map[string]string{"": "kelp delete", "kelp": "kelp delete", "work": "kelp --name kelp delete"} {
		t.Setenv(NameVariable, chosen)
		if got := Command(c, "delete"); got != want {
			t.Errorf("with %s=%s: got %q, want %q", NameVariable, chosen, got, want)
		}
	}
}
