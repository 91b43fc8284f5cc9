package cluster

import (
	"errors"
	"maps"
	"os"
	"slices"
	"testing"

	"kelp/internal/contract/config"
	"kelp/internal/host/keeper"
	"kelp/internal/host/state"
)

func TestListAndInspectFindTheSameSiblings(t *testing.T) {
	home := state.Home(t.TempDir())
	for name, joined := range map[string]*state.Joined{"a": nil, "a-2": {Parent: "a"}, "a-3": {Parent: "a"}, "b": {}, "c-2": {Parent: "c"}} {
		c := state.Cluster{Home: home, Name: name}
		record, err := decideRecord(c, nil, config.Config{}, usualHost(), nil)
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
		if listed.Healthy || alone.Healthy || len(listed.Problems) == 0 {
			t.Errorf("%s is stopped, and passes for healthy: %+v", listed.Name, listed)
		}
		if err != nil || !maps.Equal(listed.Siblings, want[listed.Name]) || !maps.Equal(alone.Siblings, want[listed.Name]) {
			t.Errorf("%s has %v in the list and %v alone: %v", listed.Name, listed.Siblings, alone.Siblings, err)
		}
	}
}

func TestASickSiblingMakesTheClusterUnhealthy(t *testing.T) {
	s := Status{State: keeper.Running, Healthy: true, Siblings: map[string]keeper.State{}}
	if s.addSibling(Status{Name: "a-2", State: keeper.Running, Healthy: true}); !s.Healthy {
		t.Errorf("with a healthy sibling: %+v", s)
	}
	s.addSibling(Status{Name: "a-3", State: keeper.Degraded, Problems: []string{"it hangs"}})
	if s.Healthy || !slices.Equal(s.Problems, []string{"node a-3: it hangs"}) {
		t.Errorf("with a sick one: %+v", s)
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
