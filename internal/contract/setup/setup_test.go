package setup

import (
	"strings"
	"testing"
)

func TestParseKeepsEachObjectsText(t *testing.T) {
	// A YAML library would write the first with another blank line, and cannot read the second.
	const (
		folded  = "# A comment.\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\ndata:\n  text: >\n    a\n      b\n"
		escaped = `{"apiVersion": "v1", "kind": "List", "items": [], "url": "a\/b"}` + "\n"
		clean   = "---\n" + folded + "--- # more\n# none\n---\n" + escaped
	)
	for _, text := range []string{clean, "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"), strings.TrimSpace(clean)} {
		objects, err := Parse("f", []byte(text))
		if err != nil || len(objects) != 2 {
			t.Fatalf("%q gave %s: %v", text, objects, err)
		}
		for i, want := range []Object{{"f:3", []byte(folded)}, {"f:13", []byte(escaped)}} {
			if got := objects[i]; got.Place != want.Place || strings.ReplaceAll(string(got.Text), "\r", "") != string(want.Text) {
				t.Errorf("got %s, want %s", got, want)
			}
		}
	}
}

func TestParseNamesAFaultsLine(t *testing.T) {
	const good = "{apiVersion: v1, kind: Pod, metadata: {name: a}}\n"
	for text, want := range map[string]string{
		good + "---\na: 1\n b: 2": "f: not valid YAML: line 4",
		"\n- a list":              "f:2: an object needs",
		good + "---\nkind: Pod":   "f:3: an object needs",
		good + "--- " + good:      "f:1: an object needs",
	} {
		if _, err := Parse("f", []byte(text)); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%q gave %v, want %q", text, err, want)
		}
	}
}
