package kubelet

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"kelp/internal/node/runtime/podinfo"
	"kelp/internal/sys/subpath"
)

// A use is one container's mount of a volume.
type use struct {
	podinfo.Mount
	// part is the subPath, from "/". It is empty if a variable decides it.
	part   string
	writes bool
	// alone is set for an init container that ends before any other starts.
	alone      bool
	propagates bool
}

// overlaps reports whether the two mounts may show the same file.
func (u use) overlaps(o use) bool {
	return u.part == "" || o.part == "" || subpath.Within(u.part, o.part) || subpath.Within(o.part, u.part)
}

// A usedVolume is a volume with its mounts.
type usedVolume struct {
	corev1.Volume
	uses []use
}

// usedVolumes returns the pod's volumes by what they are, since two may name one
// claim or path. A claim or a path has the same key in every pod.
func usedVolumes(pod *corev1.Pod) map[string]*usedVolume {
	byKey, byName := map[string]*usedVolume{}, map[string]*usedVolume{}
	readOnly := map[string]bool{}
	for _, v := range pod.Spec.Volumes {
		key := "the volume " + v.Name
		switch {
		case v.PersistentVolumeClaim != nil:
			key, readOnly[v.Name] = "the claim "+pod.Namespace+"/"+v.PersistentVolumeClaim.ClaimName, v.PersistentVolumeClaim.ReadOnly
		case v.HostPath != nil:
			key = "the hostPath " + path.Clean(v.HostPath.Path)
		}
		byKey[key] = cmp.Or(byKey[key], &usedVolume{Volume: v})
		byName[v.Name] = byKey[key]
	}
	alone := true
	for i, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if i >= len(pod.Spec.InitContainers) || (c.RestartPolicy != nil && *c.RestartPolicy == corev1.ContainerRestartPolicyAlways) {
			alone = false
		}
		for _, m := range c.VolumeMounts {
			u := use{
				Mount: podinfo.Mount{Container: c.Name, Path: path.Join("/", m.MountPath)}, writes: !m.ReadOnly && !readOnly[m.Name], alone: alone,
				propagates: m.MountPropagation != nil && *m.MountPropagation != corev1.MountPropagationNone,
			}
			if m.SubPathExpr == "" {
				u.part = path.Join("/", m.SubPath)
			}
			if v := byName[m.Name]; v != nil {
				v.uses = append(v.uses, u)
			}
		}
	}
	return byKey
}

// planShares says which folders a gVisor sandbox is to mount only once. Otherwise
// each container has a file system of its own, with its own locks, sockets and
// watches. A folder that is mounted once is also cached as if no one else changed
// it, so that is only for volumes that are the pod's own. apart names the volumes
// that are left with several writers who do not see each other's locks.
func planShares(pod *corev1.Pod, isOwn func(corev1.Volume) bool) (shares []podinfo.Share, apart []string) {
	volumes := usedVolumes(pod)
	for _, key := range slices.Sorted(maps.Keys(volumes)) {
		v := volumes[key]
		together := filter(v.uses, func(u use) bool { return !u.alone })
		whole := filter(v.uses, func(u use) bool { return u.part == "/" })
		switch {
		case v.ConfigMap != nil, v.Secret != nil, v.DownwardAPI != nil, v.Projected != nil:
			// Clients read the API token again by themselves, and nearly every pod has one.
			if slices.ContainsFunc(whole, func(u use) bool { return !u.alone }) && !strings.HasPrefix(v.Name, "kube-api-access-") {
				shares = append(shares, podinfo.Share{Kind: podinfo.Mirror, Mounts: mountsOf(whole)})
			}
			continue
		case v.EmptyDir != nil && len(whole) == len(v.uses) && slices.ContainsFunc(whole, func(u use) bool { return u.Path == "/dev/shm" }):
			share := podinfo.Share{Kind: podinfo.Memory, Mounts: mountsOf(whole)}
			if v.EmptyDir.SizeLimit != nil {
				share.Size = v.EmptyDir.SizeLimit.Value()
			}
			shares = append(shares, share)
			continue
		}
		kind := podinfo.Claim
		if v.EmptyDir != nil {
			kind = podinfo.Scratch
		}
		for _, u := range together {
			group := filter(together, u.overlaps)
			writers := len(filter(group, func(o use) bool { return o.writes }))
			alike := !slices.ContainsFunc(group, func(o use) bool { return o.part != u.part || o.part == "" || o.propagates })
			switch {
			case len(group) < 2 || writers == 0:
			case alike && (v.EmptyDir != nil || isOwn(v.Volume)):
				if u == group[0] {
					shares = append(shares, podinfo.Share{Kind: kind, Mounts: mountsOf(group)})
				}
			case writers > 1 && !slices.Contains(apart, key):
				apart = append(apart, key)
			}
		}
	}
	return shares, apart
}

func filter(uses []use, keep func(use) bool) []use {
	return slices.DeleteFunc(slices.Clone(uses), func(u use) bool { return !keep(u) })
}

func mountsOf(uses []use) (mounts []podinfo.Mount) {
	for _, u := range uses {
		mounts = append(mounts, u.Mount)
	}
	return mounts
}
