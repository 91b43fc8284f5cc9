// Package resolvconf reads the host's resolv.conf.
package resolvconf

import (
	"io"
	"net/netip"
	"os"
	"slices"
	"strings"
)

// Path is where the host keeps the file.
const Path = "/etc/resolv.conf"

const maxFile = 64 << 10

// File is what kelp uses of a resolv.conf.
type File struct {
	Servers []netip.Addr
	// Search holds the domains in which short names are looked up.
	Search []string
	// TCPOnly is set where the servers must not be asked by UDP.
	TCPOnly bool
}

// Read returns what the file says right now. One that is missing says nothing.
func Read(path string) File {
	var text []byte
	if f, err := os.Open(path); err == nil {
		text, _ = io.ReadAll(io.LimitReader(f, maxFile))
		f.Close()
	}
	return Parse(string(text))
}

// Parse skips what it does not understand, as the C library does.
func Parse(text string) (f File) {
	for line := range strings.Lines(strings.TrimPrefix(text, "\uFEFF")) {
		if comment := strings.IndexAny(line, "#;"); comment >= 0 {
			line = line[:comment]
		}
		switch words := strings.Fields(line); {
		case len(words) < 2:
		case words[0] == "nameserver":
			if a, err := netip.ParseAddr(words[1]); err == nil {
				f.Servers = append(f.Servers, a)
			}
		case words[0] == "options":
			// Go's resolver also takes the spellings of the BSDs.
			f.TCPOnly = f.TCPOnly || slices.ContainsFunc(words, func(w string) bool { return w == "use-vc" || w == "usevc" || w == "tcp" })
		case words[0] == "search" || words[0] == "domain":
			f.Search = slices.DeleteFunc(words[1:], func(domain string) bool { return domain == "." })
		}
	}
	return f
}
