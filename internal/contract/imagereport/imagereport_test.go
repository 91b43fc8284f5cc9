package imagereport

import (
	"encoding/json"
	"slices"
	"testing"
)

func TestLoadNamesEachFailureOnce(t *testing.T) {
	has := Loaded{Images: []string{"b:1", "a:1"}}
	l := Load{Nodes: []Node{
		{Name: "one", Loaded: has},
		{Name: "two", Error: "it is down"},
		{Name: "three", Error: "full\x1b\none: forged"},
		{Name: "four", Error: "it is down"},
		{Name: "five", Loaded: has},
	}}
	const want = "3 of 5 nodes failed:\n  two, four: it is down\n  three: full; one: forged"
	if err := l.Err(); err == nil || err.Error() != want {
		t.Errorf("got %v\nwant %s", err, want)
	}
	if got := l.Images(); !slices.Equal(got, has.Images) {
		t.Errorf("the images are %q", got)
	}
}

func TestLoadReadsAnEarlierNodesAnswer(t *testing.T) {
	var l Load
	if err := json.Unmarshal([]byte(`["a:1"]`), &l); err != nil || l.Err() != nil || !slices.Equal(l.Images(), []string{"a:1"}) {
		t.Errorf("got %+v, %v", l, err)
	}
}
