// Package spec rewrites the OCI specs that containerd makes, so that a runtime
// can carry them out in a rootless node. Each rewrite is a pure function, and
// each runtime gets those that it needs.
package spec

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	specs "github.com/opencontainers/runtime-spec/specs-go"
)

const fileName = "config.json"

// Read returns the spec of a bundle. Its Process and Linux are never nil.
func Read(bundle string) (*specs.Spec, error) {
	path := filepath.Join(bundle, fileName)
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var s specs.Spec
	if err := json.Unmarshal(data, &s); err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	if s.Process == nil || s.Linux == nil {
		return nil, fmt.Errorf("%s does not describe a Linux process", path)
	}
	return &s, nil
}

// Write replaces the spec of a bundle. Bundles live in memory and no runtime
// has read this one yet, so a plain write will do.
func Write(bundle string, s *specs.Spec) error {
	data, err := json.Marshal(s)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(bundle, fileName), data, 0o600)
}

// IsSandbox reports whether s is a pod's pause container.
func IsSandbox(s *specs.Spec) bool {
	return s.Annotations["io.kubernetes.cri.container-type"] == "sandbox"
}

// SandboxID returns the ID of the first container of the pod.
func SandboxID(s *specs.Spec) string { return s.Annotations["io.kubernetes.cri.sandbox-id"] }

// Namespace returns the entry of s for one kind of namespace, or nil if the
// container stays in the node's.
func Namespace(s *specs.Spec, kind specs.LinuxNamespaceType) *specs.LinuxNamespace {
	i := slices.IndexFunc(s.Linux.Namespaces, func(ns specs.LinuxNamespace) bool { return ns.Type == kind })
	if i < 0 {
		return nil
	}
	return &s.Linux.Namespaces[i]
}

// NarrowSandbox takes from a pause container what its program has no use for: the mounts that
// the runtime itself does not need, and the system calls of other architectures. The runtime
// would take longer to compile the filter for those than to do all else.
func NarrowSandbox(s *specs.Spec) {
	if !IsSandbox(s) {
		return
	}
	s.Mounts = slices.DeleteFunc(s.Mounts, func(m specs.Mount) bool { return m.Destination != "/proc" && m.Destination != "/dev" })
	if s.Linux.Seccomp != nil {
		s.Linux.Seccomp.Architectures = nil
	}
}

// LowerVersion claims a version of the format that every runtime knows. Later
// ones only add fields, but crun before 1.14.3 refuses them.
func LowerVersion(s *specs.Spec) { s.Version = "1.0.2" }
