package main

import (
	"bytes"
	"cmp"
	"debug/buildinfo"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	gomodule "golang.org/x/mod/module"
)

// stdlib is the name by which vulnerability databases know Go's own code.
const stdlib = "stdlib"

// A module is one version of a Go module that kelp carries.
type module struct {
	gomodule.Version
	// programs are those that link it.
	programs []string
	notices  []notice
}

// A notice is a file of legal text, at a path in its module.
type notice struct{ path, text string }

// linkedModules reads the modules of program and of the payload's Go programs.
func linkedModules(program, payload string) ([]module, error) {
	files, err := filepath.Glob(filepath.Join(payload, "bin", "*"))
	if err != nil {
		return nil, err
	}
	users := map[gomodule.Version][]string{}
	for _, file := range append([]string{program}, files...) {
		info, err := buildinfo.ReadFile(file)
		if err != nil && file != program {
			continue // A script, or a C program.
		} else if err != nil {
			return nil, err
		}
		for _, v := range versions(info) {
			users[v] = append(users[v], filepath.Base(file))
		}
	}
	env, err := exec.Command("go", "env", "GOROOT", "GOMODCACHE").Output()
	if err != nil {
		return nil, fmt.Errorf("go env: %w", err)
	}
	goroot, cache, _ := strings.Cut(strings.TrimSpace(string(env)), "\n")
	sorted := slices.Collect(maps.Keys(users))
	gomodule.Sort(sorted)
	var modules []module
	for _, v := range sorted {
		dir := goroot
		if v.Path != stdlib {
			// Both fail only for a name that Go would not have built.
			name, _ := gomodule.EscapePath(v.Path)
			version, _ := gomodule.EscapeVersion(v.Version)
			dir = filepath.Join(cache, name+"@"+version)
		}
		notices, err := findNotices(os.DirFS(dir))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", dir, err)
		}
		modules = append(modules, module{v, users[v], notices})
	}
	return modules, nil
}

// versions lists what a program links, but for kelp's own modules.
func versions(info *buildinfo.BuildInfo) []gomodule.Version {
	list := []gomodule.Version{{Path: stdlib, Version: "v" + strings.TrimPrefix(strings.Fields(info.GoVersion)[0], "go")}}
	for _, m := range append(info.Deps, &info.Main) {
		if m = cmp.Or(m.Replace, m); m.Sum != "" {
			list = append(list, gomodule.Version{Path: m.Path, Version: m.Version})
		}
	}
	return list
}

var (
	noticeName = regexp.MustCompile(`(?i)^(licen[cs]e|copying|notice|patents)([._-].*)?$`)
	// No program links what is in these. Kubernetes keeps its dependencies'
	// licences in LICENSES, and those that are linked have their own.
	notLinked = []string{"LICENSES", "cmd/vendor", "docs", "test", "testdata"}
)

// findNotices also looks below the top, where copied code keeps its own terms.
func findNotices(tree fs.FS) ([]notice, error) {
	var notices []notice
	err := fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && slices.ContainsFunc(notLinked, func(dir string) bool { return strings.HasSuffix("/"+name, "/"+dir) }):
			return fs.SkipDir
		case entry.IsDir() || !noticeName.MatchString(entry.Name()) || path.Ext(name) == ".go":
			return nil
		}
		text, err := fs.ReadFile(tree, name)
		notices = append(notices, notice{name, strings.TrimSpace(string(text))})
		return err
	})
	return notices, err
}

// writeLicenses prints each text once, below the files that have it.
func writeLicenses(out *bytes.Buffer, modules []module) {
	var texts []string
	holders := map[string]string{}
	for _, m := range modules {
		if len(m.notices) == 0 {
			fmt.Fprintf(os.Stderr, "warning: found no licence for %s; do not pass this build on\n", m.Version)
		}
		for _, n := range m.notices {
			if holders[n.text] == "" {
				texts = append(texts, n.text)
			}
			holders[n.text] += fmt.Sprintf("%s: %s\n", m.Version, n.path)
		}
	}
	rule := strings.Repeat("=", 78)
	for _, text := range texts {
		fmt.Fprintf(out, "%s\n%s%s\n\n%s\n\n", rule, holders[text], rule, text)
	}
}
