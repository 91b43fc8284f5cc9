package podusers

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/owners"
	"kelp/internal/sys/mount"
	"kelp/internal/sys/subpath"
)

// kind says whose a volume's files are, and so whether their owners may change.
type kind int

const (
	// foreign files are the node's, and never change.
	foreign kind = iota
	// mounted files are the user's. They never change either, and a pod gets them as they are.
	mounted
	// scratch files are the pod's own, and go with it.
	scratch
	// rewritten files are the pod's own too, and the kubelet replaces them.
	rewritten
	// claimed files pass from pod to pod.
	claimed
)

// kinds has the kubelet's folder for each volume plugin.
var kinds = map[string]kind{
	"kubernetes.io~empty-dir":    scratch,
	"kubernetes.io~configmap":    rewritten,
	"kubernetes.io~secret":       rewritten,
	"kubernetes.io~projected":    rewritten,
	"kubernetes.io~downward-api": rewritten,
	"kubernetes.io~local-volume": claimed,
}

// nodeData are the folders that no volume can make a pod's.
var nodeData = []string{nodefs.KubeletRoot, nodefs.ContainerdRoot, nodefs.Etcd, nodefs.Data, nodefs.Var + "/log"}

// nodeRoot are the places in the node's root that no volume which holds them can
// make a pod's.
var nodeRoot = []string{"/bin", "/etc/ssl/certs", nodefs.CNIBin, nodefs.CNIConfig, nodefs.FlexVolumes}

// forVolumes reports whether a path in the node's data is there only for pods.
func forVolumes(path string) bool {
	if subpath.Within(path, nodefs.Kept) {
		return !slices.ContainsFunc(nodeRoot, func(own string) bool { return subpath.Within(nodefs.Kept+own, path) })
	}
	return path != "" && !slices.ContainsFunc(nodeData, func(dir string) bool { return nested(path, dir) })
}

// nested reports whether either path is, or lies below, the other.
func nested(a, b string) bool { return subpath.Within(a, b) || subpath.Within(b, a) }

// volume is the volume that a mount shows all or a part of.
type volume struct {
	kind kind
	// root is the volume's top, and subPath the way from there to the mount's source.
	root, subPath string
}

func (m *Manager) prepareMounts(ctx context.Context, p *pod, mounts []*cri.Mount, running func(sandbox string) bool) error {
	var table mount.Table
	for _, bind := range mounts {
		if p.block.Size > 0 {
			bind.UidMappings, bind.GidMappings = mappings(p.block)
		}
		if bind.GetImage() != nil || (p.block.Size == 0 && !mayBeClaim(p, bind.HostPath)) {
			continue
		}
		// The runtime makes a source that is missing, but too late to be looked at.
		if _, err := os.Stat(bind.HostPath); errors.Is(err, os.ErrNotExist) && p.block.Size > 0 {
			_ = os.MkdirAll(bind.HostPath, 0o755) // If that fails, so does the search below.
		}
		var err error
		if table == nil {
			if table, err = mount.ReadTable(); err != nil {
				return err
			}
		}
		v, err := findVolume(table, p.dir, bind.HostPath)
		if err != nil && p.block.Size == 0 {
			continue // No claim is so hard to find, and the runtime may well mount it.
		}
		if err == nil && v.kind == claimed {
			err = m.claims.use(v.root, p, running)
		}
		if err == nil && p.block.Size > 0 {
			err = m.give(ctx, p, v, bind)
		}
		if err != nil {
			return fmt.Errorf("the volume at %s: %w", bind.ContainerPath, err)
		}
	}
	return nil
}

// mayBeClaim spares most ordinary pods the reading of the mount table.
func mayBeClaim(p *pod, source string) bool {
	return source != "" && (!subpath.Within(source, p.dir) || kindOf(source) == claimed || subpath.Within(source, p.dir+"/volume-subpaths"))
}

// give makes one mount's files the pod's: by a mapping, which stays in bind
// for the runtime to make, or by shifting them.
func (m *Manager) give(ctx context.Context, p *pod, v volume, bind *cri.Mount) error {
	cause := errors.New("the pod's runtime makes no ID-mapped mounts")
	if p.mapsMounts && v.kind != claimed {
		if cause = m.kernel.maps(bind.HostPath); cause == nil {
			return nil
		}
	}
	bind.UidMappings, bind.GidMappings = nil, nil
	switch {
	case v.kind == mounted:
	case v.kind == foreign:
		if info, err := os.Stat(bind.HostPath); err == nil && info.Mode()&os.ModeDevice != 0 {
			return nil // A device has no files, and its mode says who may open it.
		}
		return fmt.Errorf("%s cannot be given to a pod with hostUsers: false: %w, and kelp changes no owners in the node's own folders; "+
			"use a claim of the default StorageClass, or remove hostUsers: false", bind.HostPath, cause)
	case v.kind == rewritten:
		return m.updates.follow(ctx, v.root, p.block)
	case !owners.Shifted(v.root, p.block):
		return owners.Shift(v.root, p.block)
	case !owners.Shifted(bind.HostPath, p.block):
		// The kubelet has just made a missing subPath, as the node's root.
		return owners.ShiftSubPath(v.root, v.subPath, p.block)
	}
	return nil
}

// findVolume says what source is. It goes by where the files really are, since
// a claim and a subPath are bind mounts that may lead into the user's folders.
func findVolume(table mount.Table, podDir, source string) (volume, error) {
	at, err := table.Locate(source)
	if err != nil {
		return volume{}, err
	}
	data, err := table.Locate(nodefs.Var)
	if err != nil {
		return volume{}, err
	}
	// inData returns the plain path of a place in the node's data, or "".
	inData := func(p mount.Origin) string {
		if rel, ok := p.Rel(data); ok {
			return filepath.Join(nodefs.Var, rel)
		}
		return ""
	}
	path := inData(at)
	if rest, ok := strings.CutPrefix(path, nodefs.Volumes+"/"); ok {
		name, subPath, _ := strings.Cut(rest, "/")
		return volume{claimed, filepath.Join(nodefs.Volumes, name), subPath}, nil
	}
	if path == podDir+"/etc-hosts" || strings.HasPrefix(path, podDir+"/containers/") {
		return volume{kind: scratch, root: path}, nil
	}
	for _, dir := range volumeDirs(podDir) {
		top, via, err := table.LocateMount(dir)
		subPath, ok := at.Rel(top)
		if err != nil || !ok {
			continue
		}
		switch kind, root := kindOf(dir), inData(top); {
		case kind == claimed && forVolumes(root):
			return volume{claimed, root, subPath}, nil
		case kind != claimed && (root == dir || (via.Mountpoint == dir && via.FSType == "tmpfs" && via.Root == "/")):
			return volume{kind, dir, subPath}, nil
		}
	}
	if forVolumes(path) {
		return volume{kind: claimed, root: path}, nil // A hostPath.
	}
	// A mount of the user's home has the node's data below it, though masked.
	if path == "" && inUsersMount(table, at) {
		return volume{kind: mounted}, nil
	}
	return volume{}, nil
}

// inUsersMount reports whether one of the user's mounts has the file at that origin.
func inUsersMount(table mount.Table, at mount.Origin) bool {
	return slices.ContainsFunc(table, func(m *mountinfo.Info) bool {
		return at.Within(mount.Shown(m)) && subpath.Within(filepath.Dir(m.Mountpoint), nodefs.Mounts)
	})
}

// volumeDirs lists the kubelet's folder for each volume of a pod.
func volumeDirs(podDir string) []string {
	dirs, _ := filepath.Glob(podDir + "/volumes/*/*")
	return dirs
}

func kindOf(volumeDir string) kind { return kinds[filepath.Base(filepath.Dir(volumeDir))] }
