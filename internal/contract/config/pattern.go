package config

import (
	"regexp"
	"sync"
)

// pattern compiles expr at its first use. Programs that run for each pod import
// this package for its types, and check nothing.
func pattern(expr string) func(string) bool {
	compiled := sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(expr) })
	return func(s string) bool { return compiled().MatchString(s) }
}
