package boot

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"kelp/internal/config"
	"kelp/internal/layout"
	"kelp/internal/mount"
	"kelp/internal/plan"
	"kelp/internal/sandbox"
)

// kept are the folders beside /var where manifests commonly put hostPath and
// local volumes. They are on disk, so that those outlive the node.
var kept = []string{"/data", "/mnt", "/srv"}

var links = map[string]string{
	"/dev/fd":     "/proc/self/fd",
	"/dev/stdin":  "/proc/self/fd/0",
	"/dev/stdout": "/proc/self/fd/1",
	"/dev/stderr": "/proc/self/fd/2",
	"/dev/ptmx":   "pts/ptmx",
	"/etc/mtab":   "/proc/self/mounts",
	"/sbin":       "bin",
	"/var/run":    "/run",
}

// staticFiles are the same on every node.
var staticFiles = map[string]string{
	"/etc/passwd":     "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n",
	"/etc/group":      "root:x:0:\nnogroup:x:65534:\n",
	"/etc/os-release": "ID=kelp\nNAME=kelp\nPRETTY_NAME=kelp\n",
	// nft looks protocols up by name.
	"/etc/protocols": "ip 0 IP\nicmp 1 ICMP\ntcp 6 TCP\nudp 17 UDP\nipv6-icmp 58 IPv6-ICMP\nsctp 132 SCTP\n",
}

// furnish fills the entered root with what the components expect of a host.
func furnish(b *sandbox.Boot) error {
	if err := unix.Sethostname([]byte(b.Plan.Name)); err != nil {
		return fmt.Errorf("set the hostname: %w", err)
	}
	for _, dir := range []string{"/bin", "/etc", "/root", "/var/tmp", "/var/lib", layout.Logs} {
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(layout.Run, 0o700); err != nil {
		return err
	}
	for name, target := range links {
		if err := os.Symlink(target, name); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	if err := writeFiles(b); err != nil {
		return err
	}
	if out, err := exec.Command(layout.Bin+"/busybox", "--install", "-s", "/bin").CombinedOutput(); err != nil {
		return fmt.Errorf("install busybox: %w: %s", err, out)
	}
	for _, dir := range kept {
		source := filepath.Join(layout.Kept, dir)
		if err := os.MkdirAll(source, 0o755); err != nil {
			return err
		}
		if err := mount.Bind(source, dir); err != nil {
			return err
		}
	}
	if err := placeMounts(b.Plan.Mounts()); err != nil {
		return err
	}
	// Volumes with mountPropagation need a shared root.
	return mount.Propagation("/", unix.MS_SHARED|unix.MS_REC)
}

func writeFiles(b *sandbox.Boot) error {
	encoded, err := json.Marshal(b.Plan)
	if err != nil {
		return err
	}
	if err := writeFile(layout.Plan, plan.File{Data: encoded, Secret: true}); err != nil {
		return err
	}
	for path, text := range staticFiles {
		if err := writeFile(path, plan.File{Data: []byte(text)}); err != nil {
			return err
		}
	}
	for path, file := range b.Files {
		if err := writeFile(path, file); err != nil {
			return err
		}
	}
	return nil
}

func writeFile(path string, file plan.File) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	mode := fs.FileMode(0o644)
	if file.Secret {
		mode = 0o600
	}
	return os.WriteFile(path, file.Data, mode)
}

// placeMounts binds the user's mounts to their paths, outer ones first. Of two
// at one path, the later lies on top.
func placeMounts(mounts []config.Mount) error {
	order := make([]int, len(mounts))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(a, b int) int { return len(mounts[a].Node) - len(mounts[b].Node) })
	for _, i := range order {
		if err := mount.Bind(sandbox.StagedMount(i), mounts[i].Node); err != nil {
			return fmt.Errorf("mount %s: %w", mounts[i], err)
		}
	}
	return nil
}
