// Package upstream checks the facts about upstream's code on which kelp's stand-ins
// rest, where neither the compiler nor a call can. It reads the source of the
// versions that go.mod names and links none of them, so it runs in seconds, also
// while kelp does not yet compile against a new version.
//
// A failure does not prove a fault. Read the declaration that it names, mend the
// stand-in if what it relies on has ceased to be true, and then update the check.
package upstream

import (
	"fmt"
	"go/ast"
	"go/build"
	"go/format"
	"go/parser"
	"go/token"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const top = "../.."

// A reliance is one thing that a stand-in takes to be true of upstream.
type reliance struct {
	t             *testing.T
	standIn, fact string
}

// relies states a fact. standIn is a path from the top of the tree.
func relies(t *testing.T, standIn, fact string) reliance {
	t.Helper()
	if _, err := os.Stat(filepath.Join(top, standIn)); err != nil {
		t.Errorf("the stand-in has moved or is gone: %v", err)
	}
	return reliance{t, standIn, fact}
}

// code is a part of upstream's source, without comments, and with one space for
// each run of white space.
type code struct {
	reliance
	where, text string
}

// in returns a package's function, Type.Method, type, constant or variable.
func (r reliance) in(pkg, name string) code {
	r.t.Helper()
	all, err := declarations(pkg)
	if err != nil {
		r.t.Fatalf("%s relies on %s, which cannot be read: %v", r.standIn, pkg, err)
	}
	c := code{r, pkg + "." + name, all[name]}
	if c.text == "" {
		c.fail("is gone")
	}
	return c
}

func (c code) fail(format string, args ...any) {
	c.t.Helper()
	c.t.Errorf("re-examine %s\nIt relies on this: %s.\nBut %s %s.", c.standIn, c.fact, c.where, fmt.Sprintf(format, args...))
}

// has checks that the code has these pieces, in this order.
func (c code) has(pieces ...string) {
	c.t.Helper()
	rest := c.text
	for _, piece := range pieces {
		var found bool
		if _, rest, found = strings.Cut(rest, piece); found {
			continue
		} else if strings.Contains(c.text, piece) {
			c.fail("has `%s` out of its order", piece)
		} else {
			c.fail("no longer has `%s`", piece)
		}
		return
	}
}

// lacks checks that the code does not have a piece.
func (c code) lacks(piece string) {
	c.t.Helper()
	if strings.Contains(c.text, piece) {
		c.fail("now has `%s`", piece)
	}
}

// between narrows the code to what lies between two pieces.
func (c code) between(from, to string) code {
	c.t.Helper()
	c.has(from, to)
	_, c.text, _ = strings.Cut(c.text, from)
	c.text, _, _ = strings.Cut(c.text, to)
	c.where += fmt.Sprintf(", between `%s` and `%s`,", from, to)
	return c
}

// lists checks what the first group of a pattern matches, in any order and however often.
func (c code) lists(pattern string, want ...string) {
	c.t.Helper()
	var got []string
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(c.text, -1) {
		got = append(got, match[1])
	}
	slices.Sort(got)
	slices.Sort(want)
	if got = slices.Compact(got); !slices.Equal(got, want) {
		c.fail("now has %v, and had %v", got, want)
	}
}

var packages = map[string]map[string]string{}

// declarations returns the source of a package's declarations, by name.
func declarations(pkg string) (map[string]string, error) {
	if all, read := packages[pkg]; read {
		return all, nil
	}
	dir, err := folderOf(pkg)
	if err != nil {
		return nil, err
	}
	found, err := build.ImportDir(dir, 0)
	if err != nil {
		return nil, err
	}
	all, files := map[string]string{}, token.NewFileSet()
	for _, name := range found.GoFiles {
		file, err := parser.ParseFile(files, filepath.Join(dir, name), nil, parser.SkipObjectResolution)
		if err != nil {
			return nil, err
		}
		for _, decl := range file.Decls {
			for name, node := range named(decl) {
				var text strings.Builder
				if err := format.Node(&text, files, node); err != nil {
					return nil, err
				}
				// A package may have several functions called init.
				all[name] += strings.Join(strings.Fields(text.String()), " ") + " "
			}
		}
	}
	packages[pkg] = all
	return all, nil
}

// modules has the folders of the modules that have been looked up.
var modules = map[string]string{}

// folderOf asks the go command once for each module, and so downloads it if need be.
func folderOf(pkg string) (string, error) {
	for module, dir := range modules {
		if rest, ok := strings.CutPrefix(pkg, module+"/"); ok {
			return filepath.Join(dir, rest), nil
		}
	}
	var stderr strings.Builder
	list := exec.Command("go", "list", "-find", "-f", "{{.Module.Path}} {{.Module.Dir}}", pkg)
	list.Dir, list.Stderr = top, &stderr
	if strings.HasPrefix(pkg, gVisor) {
		list.Dir += "/gvisor"
	}
	out, err := list.Output()
	if err != nil {
		return "", fmt.Errorf("%w: %s", err, &stderr)
	}
	module, dir, _ := strings.Cut(strings.TrimSpace(string(out)), " ")
	modules[module] = dir
	return filepath.Join(dir, strings.TrimPrefix(pkg, module)), nil
}

func named(decl ast.Decl) map[string]ast.Node {
	nodes := map[string]ast.Node{}
	switch decl := decl.(type) {
	case *ast.FuncDecl:
		name := decl.Name.Name
		if decl.Recv != nil {
			for node := range ast.Preorder(decl.Recv.List[0].Type) {
				if receiver, ok := node.(*ast.Ident); ok {
					name = receiver.Name + "." + name
					break
				}
			}
		}
		nodes[name] = decl
	case *ast.GenDecl:
		for _, spec := range decl.Specs {
			switch spec := spec.(type) {
			case *ast.TypeSpec:
				nodes[spec.Name.Name] = spec
			case *ast.ValueSpec:
				for _, name := range spec.Names {
					nodes[name.Name] = spec
				}
			}
		}
	}
	return nodes
}
