package state

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"

	"kelp/internal/contract/pki"
)

func withRecord(t *testing.T, text string) Cluster {
	c := Cluster{Home: Home(t.TempDir()), Name: "kelp"}
	if err := errors.Join(os.MkdirAll(c.Dir(), 0o700), os.WriteFile(c.recordFile(), []byte(text), 0o600)); err != nil {
		t.Fatal(err)
	}
	return c
}

// Users have such records on disk. The fixtures must never be edited.
func TestEachFormatOpensWhole(t *testing.T) {
	for format := 1; format <= Format; format++ {
		opensWhole(t, fmt.Sprintf("testdata/format%d.json", format))
	}
}

func TestARotatedControlPlaneIsKeptFromAnOlderKelp(t *testing.T) {
	opensWhole(t, "testdata/format3-rotated.json")
}

// A node's cluster knows it by what is derived from its key.
func TestAStoredKeyKeepsItsMeaning(t *testing.T) {
	node := Node("testdata/format2-node")
	key, keyErr := node.Key()
	members, err := node.Peers().Load()
	if err := errors.Join(keyErr, err); err != nil || len(members) != 2 {
		t.Fatal(members, err)
	}
	if own := members[1]; own.MeshKey != key.Public() || own.Identity != pki.Fingerprint(pki.MemberKey(key).Public()) || !members[0].ControlPlane() {
		t.Errorf("the key is not that of the worker among %+v", members)
	}
}

func opensWhole(t *testing.T, fixture string) {
	stored, err := os.ReadFile(fixture)
	if err != nil {
		t.Fatal(err)
	}
	c := withRecord(t, string(stored))
	r, err := c.Load()
	if err == nil {
		err = c.Save(r)
	}
	if err != nil {
		t.Fatal(err)
	}
	saved, _ := os.ReadFile(c.recordFile())
	var before, after any
	if err := errors.Join(json.Unmarshal(stored, &before), json.Unmarshal(saved, &after)); err != nil || !reflect.DeepEqual(before, after) {
		t.Errorf("%s is saved as %s (%v)", fixture, saved, err)
	}
}

func TestRecordsThatAreRefused(t *testing.T) {
	if _, err := withRecord(t, `{"format": 99, "addresses": "another shape"}`).Load(); !errors.Is(err, ErrNewer) {
		t.Errorf("a newer format: %v", err)
	}
	for _, text := range []string{"", "{", "{}", `{"format": 1}`} {
		if _, err := withRecord(t, text).Load(); err == nil || !strings.Contains(err.Error(), "cluster.json is damaged") {
			t.Errorf("%q: %v", text, err)
		}
	}
	// Data with no record must not be taken for a new cluster's.
	c := Cluster{Home: Home(t.TempDir()), Name: "kelp"}
	if r, err := c.Load(); r != nil || err != nil {
		t.Errorf("no cluster: %v, %v", r, err)
	}
	if err := os.MkdirAll(c.Node().Data(), 0o700); err != nil {
		t.Fatal(err)
	}
	if _, err := c.Load(); err == nil {
		t.Error("data with no record was accepted")
	}
}

func TestARecordThatCannotBeReadIsNoReasonToDelete(t *testing.T) {
	c := Cluster{Home: Home(t.TempDir()), Name: "kelp"}
	if err := os.MkdirAll(c.recordFile(), 0o700); err != nil {
		t.Fatal(err)
	}
	if _, err := c.Load(); err == nil || strings.Contains(err.Error(), "kelp delete") {
		t.Errorf("got %v", err)
	}
}

func TestARecordThatComesOrGoesIsNotDamaged(t *testing.T) {
	whole, err := os.ReadFile("testdata/format1.json")
	if err != nil {
		t.Fatal(err)
	}
	c := withRecord(t, string(whole))
	for round := range 400 {
		from, to := c.Dir(), c.Home.Temp()
		if round%2 == 1 {
			from, to = to, from
		}
		moved := make(chan error, 1)
		go func() { moved <- os.Rename(from, to) }()
		for len(moved) == 0 {
			if _, err := c.Load(); err != nil {
				t.Error(err)
			}
		}
		if err := <-moved; err != nil {
			t.Fatal(err)
		}
	}
}

func TestNames(t *testing.T) {
	for name, valid := range map[string]bool{
		"a": true, "dev-2": true, strings.Repeat("a", 40): true,
		"": false, "..": false, "a/b": false, "Dev": false, "-a": false, "a-": false, "a\n": false, strings.Repeat("a", 41): false,
	} {
		if _, err := Home("/state").Cluster(name); (err == nil) != valid {
			t.Errorf("%q: %v", name, err)
		}
	}
}

func TestFindHome(t *testing.T) {
	for want, env := range map[Home]map[string]string{
		"/k":                   {"KELP_HOME": "/k/", "XDG_DATA_HOME": "/x", "HOME": "/h"},
		"/x/kelp":              {"XDG_DATA_HOME": "/x", "HOME": "/h"},
		"/h/.local/share/kelp": {"XDG_DATA_HOME": "relative", "HOME": "/h"},
		"":                     {},
	} {
		if got, err := FindHome(func(name string) string { return env[name] }); got != want || (err != nil) != (want == "") {
			t.Errorf("%v: got %q, %v", env, got, err)
		}
	}
}
