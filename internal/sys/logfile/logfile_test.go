package logfile

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"
)

func open(t *testing.T, dir string) *Reader {
	root, err := os.OpenRoot(dir)
	if err != nil {
		t.Fatal(err)
	}
	r := NewReader(root, ".", "a")
	t.Cleanup(func() { r.Close(); root.Close() })
	return r
}

func TestRotationKeepsTheLatestLinesWhole(t *testing.T) {
	dir := t.TempDir()
	w := NewWriter(dir, "a")
	w.limit = 100
	var text []byte
	for i := range 200 {
		text = fmt.Appendf(text, "line %03d\n", i)
	}
	for chunk := range slices.Chunk(text, 7) {
		_, _ = w.Write(chunk)
	}
	w.Close()
	var lines []string
	if err := open(t, dir).ReadAll(func(line string) { lines = append(lines, line) }); err != nil {
		t.Fatal(err)
	}
	if len(lines) < 11 || len(lines) > 26 {
		t.Fatalf("two files of 100 bytes hold %d lines", len(lines))
	}
	for i, line := range lines {
		if want := fmt.Sprintf("line %03d", 200-len(lines)+i); line != want {
			t.Fatalf("got %q, want %q", line, want)
		}
	}
}

func TestFollowCrossesARotationAndDropsEscapes(t *testing.T) {
	dir := t.TempDir()
	r, w := open(t, dir), NewWriter(dir, "a")
	defer w.Close()
	w.limit = 10
	ctx, cancel := context.WithCancel(t.Context())
	lines, ended := make(chan string, 10), make(chan error)
	go func() { ended <- r.Follow(ctx, func(line string) { lines <- line }) }()
	for _, c := range [][2]string{{"one\n", "one"}, {"the second\n", "the second"}, {"\x1b]0;x\a3\n", "]0;x3"}} {
		_, _ = w.Write([]byte(c[0]))
		select {
		case line := <-lines:
			if line != c[1] {
				t.Errorf("got %q, want %q", line, c[1])
			}
		case <-time.After(time.Minute):
			t.Fatalf("%q never came", c[1])
		}
	}
	cancel()
	if err := <-ended; err != nil {
		t.Error(err)
	}
}

func TestReaderRefusesWhatTheNodeMayPlant(t *testing.T) {
	secret := filepath.Join(t.TempDir(), "secret")
	if err := os.WriteFile(secret, []byte("secret\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	for name, plant := range map[string]func(string) error{
		"link": func(path string) error { return os.Symlink(secret, path) },
		"FIFO": func(path string) error { return syscall.Mkfifo(path, 0o600) },
	} {
		dir := t.TempDir()
		if err := plant(filepath.Join(dir, "a.log")); err != nil {
			t.Fatal(err)
		}
		if err := open(t, dir).ReadAll(func(line string) { t.Errorf("%s: read %q", name, line) }); err == nil {
			t.Errorf("a %s was taken for a log", name)
		}
	}
}
