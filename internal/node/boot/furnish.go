package boot

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/sys/mount"
	"kelp/internal/sys/subpath"
)

// folders are the node's own, and usual are where manifests expect to find one.
var (
	folders = []string{"/bin", "/etc", "/root", nodefs.CNIBin, nodefs.CNIConfig}
	usual   = []string{"/data", "/mnt", "/srv", "/var/tmp", "/var/lib", nodefs.Logs}
)

// generated is in memory, and holds the files that each start makes anew. The
// root, which is on disk, has only a link or a mount point for each.
const generated = "/kelp/generated"

var links = map[string]string{
	"/dev/fd":     "/proc/self/fd",
	"/dev/stdin":  "/proc/self/fd/0",
	"/dev/stdout": "/proc/self/fd/1",
	"/dev/stderr": "/proc/self/fd/2",
	"/dev/ptmx":   "pts/ptmx",
	"/etc/mtab":   "/proc/self/mounts",
	"/sbin":       "bin",
	"/var/run":    "/run",
	// A mount would come along, writable, with a read-only hostPath of /etc.
	nodefs.Etc: generated + nodefs.Etc,
}

// staticFiles are the same on every node.
var staticFiles = map[string]string{
	"/etc/passwd": "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n",
	"/etc/group":  "root:x:0:\nnogroup:x:65534:\n",
	// The settings fill it in.
	resolvConf:        "",
	"/etc/os-release": "ID=kelp\nNAME=kelp\nPRETTY_NAME=kelp\n",
	// nft looks protocols up by name.
	"/etc/protocols": "ip 0 IP\nicmp 1 ICMP\ntcp 6 TCP\nudp 17 UDP\nipv6-icmp 58 IPv6-ICMP\nsctp 132 SCTP\n",
}

// furnish enters the kept root, and fills it with what the components expect of a host.
func furnish(b *plan.Boot) error {
	if err := unix.Sethostname([]byte(b.Plan.Name)); err != nil {
		return fmt.Errorf("set the hostname: %w", err)
	}
	if err := enterKeptRoot(); err != nil {
		return err
	}
	files, err := generatedFiles(b)
	if err != nil {
		return err
	}
	points := map[string]bool{}
	for path := range files {
		if !subpath.Within(path, nodefs.Etc) {
			points[path] = false
		}
	}
	for i, m := range b.Plan.Mounts() {
		info, err := os.Stat(nodefs.StagedMount(i))
		points[m.Node] = err == nil && info.IsDir()
	}
	if err := makeFolders(); err != nil {
		return err
	}
	if err := renewMountPoints(points); err != nil {
		return err
	}
	if err := makeLinks(); err != nil {
		return err
	}
	for path, file := range files {
		if err := placeFile(path, file); err != nil {
			return err
		}
	}
	placed, err := placeMounts(b.Plan.Mounts())
	if err != nil {
		return err
	}
	// Volumes with mountPropagation need a shared root.
	if err := mount.Propagation("/", unix.MS_SHARED|unix.MS_REC); err != nil {
		return err
	}
	return watchLateMounts(placed, b.Guarded)
}

func makeFolders() error {
	for _, dir := range folders {
		if err := ensureDir(dir); err != nil {
			return err
		}
	}
	for _, dir := range usual {
		if _, err := os.Lstat(dir); err != nil {
			if err := os.MkdirAll(dir, 0o755); err != nil {
				return err
			}
		}
	}
	// containerd would start pods with the last run's network, before this one's is there.
	if err := os.Remove(nodefs.CNIList); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.MkdirAll(nodefs.Run, 0o700)
}

func makeLinks() error {
	const busybox = nodefs.Bin + "/busybox"
	applets, err := exec.Command(busybox, "--list").Output()
	if err != nil {
		return fmt.Errorf("list busybox's commands: %w", err)
	}
	all := maps.Clone(links)
	for name := range strings.FieldsSeq(string(applets)) {
		all["/bin/"+name] = busybox
	}
	for path, target := range all {
		if err := ensureLink(path, target); err != nil {
			return err
		}
	}
	return nil
}

func generatedFiles(b *plan.Boot) (plan.Files, error) {
	encoded, err := json.Marshal(b.Plan)
	files := plan.Files{nodefs.Plan: {Data: encoded, Secret: true}}
	for path, text := range staticFiles {
		files[path] = plan.File{Data: []byte(text)}
	}
	maps.Copy(files, b.Files)
	return files, err
}

// placeFile shows a file from memory at path. It is read-only there, since a
// change would be lost.
func placeFile(path string, file plan.File) error {
	source, mode := generated+path, fs.FileMode(0o644)
	if file.Secret {
		mode = 0o600
	}
	if err := os.MkdirAll(filepath.Dir(source), 0o755); err != nil {
		return err
	}
	if err := os.WriteFile(source, file.Data, mode); err != nil || subpath.Within(path, nodefs.Etc) {
		return err
	}
	if err := ensureFile(path); err != nil {
		return err
	}
	return mount.BindReadOnly(source, path)
}
