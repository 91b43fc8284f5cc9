package cli

import (
	"strings"
	"testing"
)

func TestAWrongGuessIsAnsweredWithTheRightCommand(t *testing.T) {
	t.Setenv("KELP_HOME", t.TempDir())
	for guess, want := range map[string]string{"start": "\tup\n", "stop": "\tdown\n", "get pods": "\tkubectl\n", "logs web": "kelp kubectl logs"} {
		var out strings.Builder
		if code := (&app{Streams: Streams{Out: &out, Err: &out}, progress: newProgress(&out)}).run(strings.Fields(guess)); code != 2 || !strings.Contains(out.String(), want) {
			t.Errorf("kelp %s: exit %d, want 2 and %q:\n%s", guess, code, want, &out)
		}
	}
}

func TestWrap(t *testing.T) {
	const script = "echo a command that is to be copied as it is\n"
	for text, want := range map[string]string{
		"Note: pods cannot ping outside the cluster": "Note: pods cannot ping\n      outside the\n      cluster",
		"ok  net  veth and tproxy both work\n":       "ok  net  veth and tproxy\n         both work\n",
		"         Remedy: add the line":              "         Remedy: add the\n         line",
		"Note: /a/path/that/is/longer/than/a/line":   "Note: /a/path/that/is/longer/than/a/line",
		"a very wide column  leaves no room":         "a very wide column  leaves no room",
		script:                                       script,
	} {
		if got := wrap(text, 24); got != want {
			t.Errorf("got:\n%s\nwant:\n%s", got, want)
		}
		if got := wrap(text, 0); got != text {
			t.Errorf("on a terminal of no size, got:\n%s", got)
		}
	}
}
