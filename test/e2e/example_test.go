//go:build e2e

package e2e

import (
	"flag"
	"os"
	"path/filepath"
	"testing"
)

var examples = flag.Bool("examples", false, "also test examples/ with Debian's Prometheus and Slurm")

func skipUnlessExamples(t *testing.T, target string) {
	t.Helper()
	if !*examples {
		t.Skipf("make %s runs this", target)
	}
}

// copyExample puts a folder of examples/ in the user's home.
func (s terminal) copyExample(name string) {
	s.t.Helper()
	dir := filepath.Join("..", "..", "examples", name)
	files, err := os.ReadDir(dir)
	check(s.t, err)
	for _, file := range files {
		check(s.t, s.CopyFile(filepath.Join(dir, file.Name()), filepath.Join(name, file.Name())))
	}
}
