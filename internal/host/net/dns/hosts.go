package dns

import (
	"io"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"

	"kelp/internal/contract/addrs"
)

const maxHostsFile = 16 << 20

// Hosts has the names of the host's hosts file as it is now, and addrs.HostName.
type Hosts struct {
	Path    string
	Cluster addrs.Plan

	mu sync.Mutex
	// names are those of the file as it was when it was read.
	names map[string][]netip.Addr
	read  fs.FileInfo
}

// lookUp reports whether the name is known. It may have no address that the cluster can use.
func (h *Hosts) lookUp(name string) ([]netip.Addr, bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	now, _ := os.Stat(h.Path)
	if h.names == nil || !unchanged(h.read, now) {
		var text []byte
		if f, err := os.Open(h.Path); err == nil {
			text, _ = io.ReadAll(io.LimitReader(f, maxHostsFile))
			f.Close()
		}
		h.names, h.read = parseHosts(string(text), h.Cluster), now
	}
	found, ok := h.names[canonical(name)]
	return found, ok
}

func unchanged(old, now fs.FileInfo) bool {
	if old == nil || now == nil {
		return old == now
	}
	return os.SameFile(old, now) && old.Size() == now.Size() && old.ModTime().Equal(now.ModTime())
}

func canonical(name string) string { return strings.ToLower(strings.TrimSuffix(name, ".")) }

// parseHosts leaves out the names that a block list sends nowhere, of which there may be millions.
func parseHosts(text string, cluster addrs.Plan) map[string][]netip.Addr {
	var hostLoopback []netip.Addr
	for _, family := range cluster.Families() {
		hostLoopback = append(hostLoopback, family.Host())
	}
	names := map[string][]netip.Addr{}
	for line := range strings.Lines(strings.TrimPrefix(text, "\uFEFF")) {
		line, _, _ = strings.Cut(line, "#")
		words := strings.Fields(line)
		if len(words) < 2 {
			continue
		}
		address, err := netip.ParseAddr(words[0])
		if address = address.Unmap(); err != nil || !address.IsGlobalUnicast() && !address.IsLoopback() {
			continue
		}
		for _, name := range words[1:] {
			name = strings.Clone(canonical(name))
			meant := []netip.Addr{address}
			// In a pod, loopback is the pod's own. That is right only for localhost and its like.
			if address.IsLoopback() && !strings.Contains(name, "localhost") && !strings.Contains(name, "loopback") {
				meant = slices.DeleteFunc(slices.Clone(hostLoopback), func(a netip.Addr) bool { return a.Is4() != address.Is4() })
			}
			names[name] = append(names[name], slices.DeleteFunc(meant, func(a netip.Addr) bool { return slices.Contains(names[name], a) })...)
		}
	}
	names[addrs.HostName] = hostLoopback
	return names
}
