// Package subpath says whether one path lies in another, by their names alone.
// All paths must be clean.
package subpath

import "strings"

// Within reports whether path is dir or lies below it.
func Within(path, dir string) bool {
	_, ok := Rel(path, dir)
	return ok
}

// Rel returns path as seen from dir, if it is within dir.
func Rel(path, dir string) (rel string, ok bool) {
	if path == dir {
		return ".", true
	}
	return strings.CutPrefix(path, strings.TrimSuffix(dir, "/")+"/")
}
