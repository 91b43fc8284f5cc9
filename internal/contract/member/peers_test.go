package member

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestPeersOutliveTheLossOfEitherFile(t *testing.T) {
	members := []Member{{Name: "a", MeshKey: NewKey()}, {Name: "b", Index: 1, MeshKey: NewKey()}}
	dir := t.TempDir()
	peers, spare := Peers(filepath.Join(dir, "peers.json")), filepath.Join(dir, ".spare-peers.json")
	for name, damage := range map[string]func(string) error{
		"missing": os.Remove,
		"empty":   func(path string) error { return os.Truncate(path, 0) },
		"short":   func(path string) error { return os.Truncate(path, 100) },
	} {
		for _, path := range []string{string(peers), spare} {
			if err := peers.Save(members); err != nil {
				t.Fatal(err)
			}
			if err := damage(path); err != nil {
				t.Fatal(err)
			}
			if got, err := peers.Load(); err != nil || !slices.Equal(got, members) {
				t.Errorf("%s is %s: got %v, %v", path, name, got, err)
			}
		}
	}
	for _, path := range []string{string(peers), spare} {
		if err := os.WriteFile(path, nil, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if got, err := peers.Load(); got != nil || err == nil || !strings.Contains(err.Error(), string(peers)) {
		t.Errorf("with both empty: got %v, %v", got, err)
	}
}
