package dns

import (
	"reflect"
	"strings"
	"testing"

	"github.com/coredns/caddy/caddyfile"
)

// words returns the tokens of each directive of each block.
func words(t *testing.T, text string) (blocks []map[string][]string) {
	t.Helper()
	parsed, err := caddyfile.Parse("test", strings.NewReader(text), nil)
	if err != nil {
		t.Fatalf("%v in\n%s", err, text)
	}
	for _, block := range parsed {
		directives := map[string][]string{"": block.Keys}
		for name, tokens := range block.Tokens {
			for _, token := range tokens {
				directives[name] = append(directives[name], token.Text)
			}
		}
		blocks = append(blocks, directives)
	}
	return blocks
}

func TestEachServerBlockGetsTheLineAndKeepsTheRest(t *testing.T) {
	const text = "# a } comment\r\ncorp.test:53 other.test {\r\n  forward . 192.0.2.1 {\n    max_fails 0\n  }\n}\n" +
		"wild.test {\n  template IN TXT {\n    match (.*)\\.wild\\.test\n    answer \"{{ .Name }} 60 IN TXT \\\"a #\nb\\\"\" \"\"\n  }\n  log\n}"
	want := words(t, text)
	for _, block := range want {
		block["bind"] = []string{"bind", "10.0.0.4"}
	}
	if got := words(t, addToEachBlock(text, "bind 10.0.0.4")); len(got) != 2 || !reflect.DeepEqual(got, want) {
		t.Errorf("got %q\nwant %q", got, want)
	}
}
