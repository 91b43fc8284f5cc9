package images

import (
	"context"
	"fmt"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

// closure names packages and all that they need, as if none were installed,
// but for those that match a pattern in except.
func closure(ctx context.Context, packages, except []string) ([]string, error) {
	out, err := output(exec.CommandContext(ctx, "apt-get", append([]string{
		"--simulate", "--no-install-recommends", "-o", "Dir::State::status=/dev/null",
		"-o", "Dir::Cache::pkgcache=", "install",
	}, packages...)...))
	if err != nil {
		return nil, fmt.Errorf("test images are made of Debian's packages (has `apt-get update` run?): %w", err)
	}
	var names []string
	for line := range strings.Lines(string(out)) {
		if f := strings.Fields(line); len(f) > 1 && f[0] == "Inst" && !matchesAny(except, f[1]) {
			names = append(names, f[1])
		}
	}
	return names, nil
}

func matchesAny(patterns []string, name string) bool {
	return slices.ContainsFunc(patterns, func(p string) bool {
		ok, _ := path.Match(p, name)
		return ok
	})
}

// download fetches packages into dir, installs nothing, and returns the files.
func download(ctx context.Context, dir string, packages []string) ([]string, error) {
	cmd := exec.CommandContext(ctx, "apt-get", append([]string{"-o", "Acquire::Retries=3", "download"}, packages...)...)
	cmd.Dir = dir
	if _, err := output(cmd); err != nil {
		return nil, err
	}
	return filepath.Glob(filepath.Join(dir, "*.deb"))
}

// Unpacked returns a folder with the files of one Debian package. It is for
// servers, which installing would start on the machine.
func Unpacked(ctx context.Context, name string) (string, error) {
	return cached("package", name, func(dir string) error {
		debs, err := download(ctx, dir, []string{name})
		if err == nil {
			_, err = output(exec.CommandContext(ctx, "dpkg-deb", "--extract", debs[0], dir))
		}
		return err
	})
}
