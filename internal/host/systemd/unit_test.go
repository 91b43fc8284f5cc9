package systemd

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestTextStaysText(t *testing.T) {
	const odd = "a b%h$X\"'\\\nExecStartPre=/bin/false\xff"
	text := Service{Command: []string{odd, ";"}, Environment: []string{"V=" + odd}}.Text()
	for _, want := range []string{
		` sh "a b%%h$$X\x22'\x5c\x0aExecStartPre=/bin/false\xff" ";"` + "\n",
		// systemd expands no variables here.
		"\n" + `Environment="V=a b%%h$X\x22'\x5c\x0aExecStartPre=/bin/false\xff"` + "\n",
	} {
		if !strings.Contains(text, want) {
			t.Errorf("want %s in:\n%s", want, text)
		}
	}
}

func TestInstallAndRemoveCanBeRepeated(t *testing.T) {
	t.Setenv("XDG_CONFIG_HOME", t.TempDir())
	file, err := FindUnit("a.service")
	if err != nil {
		t.Fatal(err)
	}
	link := filepath.Join(os.Getenv("XDG_CONFIG_HOME"), "systemd/user/default.target.wants/a.service")
	for _, want := range []string{"first", "second"} {
		if err := file.Install(want); err != nil {
			t.Fatal(err)
		}
		if got, err := os.ReadFile(link); string(got) != want {
			t.Fatalf("got %q, %v; want %q", got, err, want)
		}
	}
	for range 2 {
		if err := file.Remove(); err != nil {
			t.Fatal(err)
		}
	}
	_, linkErr := os.Lstat(link)
	if text, err := file.Read(); text != "" || err != nil || linkErr == nil {
		t.Fatalf("after Remove: %q, %v; link: %v", text, err, linkErr)
	}
}
