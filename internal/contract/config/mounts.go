package config

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"kelp/internal/sys/subpath"
)

// Mount shows a host folder or file in the node, for hostPath volumes.
type Mount struct {
	// Host is the path of a folder or file on the host.
	Host string `json:"host"`
	// Node is the path at which the node sees the folder or file. The default is the
	// same path as on the host. A mount cannot cover one of the node's own folders,
	// such as /etc, /proc or /var.
	Node string `json:"node,omitempty"`
	// ReadOnly prevents all writes from the node, even by a privileged pod or through
	// a writable mount of a parent folder.
	ReadOnly bool `json:"readOnly,omitempty"`
}

// ParseMount reads HOST[:NODE][:ro], the value of --mount.
func ParseMount(s string) (Mount, error) {
	parts := strings.Split(s, ":")
	var m Mount
	if last := parts[len(parts)-1]; len(parts) > 1 && (last == "ro" || last == "rw") {
		m.ReadOnly = last == "ro"
		parts = parts[:len(parts)-1]
	}
	if len(parts) > 2 || slices.Contains(parts, "") {
		return m, errors.New("want HOST[:NODE][:ro]; give a path that has a colon under mounts in the config file")
	}
	m.Host = parts[0]
	if len(parts) == 2 {
		m.Node = parts[1]
	}
	return m, nil
}

// Resolve makes the host path absolute and fills in the node path.
func (m Mount) Resolve(dir, home string) Mount {
	m.Host = resolvePath(m.Host, dir, home)
	if m.Node == "" {
		m.Node = m.Host
	}
	if m.Node != "" {
		m.Node = filepath.Clean(m.Node)
	}
	return m
}

func (m Mount) String() string {
	if m.ReadOnly {
		return m.Host + ":" + m.Node + ":ro"
	}
	return m.Host + ":" + m.Node
}

// resolvePath makes a path from the user absolute. An empty one stays empty.
func resolvePath(path, dir, home string) string {
	switch {
	case path == "":
		return ""
	case home != "" && (path == "~" || strings.HasPrefix(path, "~/")):
		return filepath.Join(home, path[1:])
	case filepath.IsAbs(path):
		return filepath.Clean(path)
	}
	return filepath.Join(dir, path)
}

// The node needs these paths for itself. A mount may lie below the first kind,
// and may touch the second in no way.
var (
	uncoverable = []string{"/bin", "/dev", "/etc", "/opt/cni/bin", "/run", "/var/lib/kubelet", "/var/log"}
	reserved    = []string{"/kelp", "/proc", "/sys", "/etc/kelp", "/run/kelp", "/run/containerd", "/var/lib/containerd", "/var/lib/etcd", "/var/lib/kelp", "/var/lib/kubelet/pods"}
)

// Check says what is wrong with a resolved mount.
func (m Mount) Check() error {
	covers := func(p string) bool { return subpath.Within(p, m.Node) }
	switch {
	case m.Host == "":
		return errors.New(`host is required; for your home write "~" in quotes, since YAML reads a bare ~ as nothing`)
	case strings.ContainsRune(m.Host+m.Node, 0):
		return errors.New("a path has a NUL byte")
	case !filepath.IsAbs(m.Node):
		return fmt.Errorf("the path in the node, %q, must start with /", m.Node)
	case slices.ContainsFunc(uncoverable, covers),
		slices.ContainsFunc(reserved, func(p string) bool { return covers(p) || subpath.Within(m.Node, p) }):
		return fmt.Errorf("the node needs %s for itself; mount %s at another path, such as /mnt/host", m.Node, m.Host)
	}
	return nil
}

// maxMounts keeps the node's mount table, which runc reads for each container, short.
const maxMounts = 256

func (c *Config) validateMounts() error {
	if len(c.Mounts) > maxMounts {
		return tooMany("mounts", len(c.Mounts), maxMounts)
	}
	var errs []error
	seen := map[string]bool{}
	for i, m := range c.Mounts {
		path := fmt.Sprintf("mounts[%d]", i)
		if err := m.Check(); err != nil {
			errs = append(errs, fieldErrorf(path, "%v", err))
		} else if seen[m.Node] {
			errs = append(errs, fieldErrorf(path, "two mounts are at %s", m.Node))
		}
		seen[m.Node] = true
	}
	return errors.Join(errs...)
}
