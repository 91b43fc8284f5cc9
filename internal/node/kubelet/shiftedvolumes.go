package kubelet

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/kubernetes/pkg/volume"

	"kelp/internal/contract/idblock"
	"kelp/internal/node/runtime/idmap"
	"kelp/internal/node/runtime/podinfo"
	"kelp/internal/node/runtime/podusers"
)

// shiftFSGroups applies a pod's fsGroup by the number that the volume's files
// have for it. Upstream would take a claim whose owners are in a pod's block for
// a mismatch, and widen the mode of every file in spite of OnRootMismatch. So it
// would in single-ID mode, where every file has the group 0.
func shiftFSGroups(plugins []volume.VolumePlugin, singleID bool) []volume.VolumePlugin {
	for i, plugin := range plugins {
		if plugin.GetPluginName() == "kubernetes.io/local-volume" {
			plugins[i] = groupShifting{plugin.(localPlugin), singleID}
		}
	}
	return plugins
}

type groupShifting struct {
	localPlugin
	singleID bool
}

func (g groupShifting) NewMounter(spec *volume.Spec, pod *corev1.Pod) (volume.Mounter, error) {
	mounter, err := g.localPlugin.NewMounter(spec, pod)
	pv := spec.PersistentVolume
	if err != nil || pv == nil || pv.Spec.Local == nil {
		return mounter, err
	}
	return adjustedMounter{mounter, func(args *volume.MounterArgs) error {
		if g.singleID {
			args.FsGroup = new(int64(0))
			return nil
		}
		stored, err := podusers.StoredGroup(pv.Spec.Local.Path, uint32(*args.FsGroup))
		args.FsGroup = new(int64(stored))
		return err
	}}, nil
}

// rewritten are the plugins whose files the kubelet replaces while a pod runs.
var rewritten = []string{"kubernetes.io/configmap", "kubernetes.io/secret", "kubernetes.io/projected", "kubernetes.io/downward-api"}

// shiftUpdates has the kubelet write a pod's updated files with the IDs of its
// block. Moved there afterwards, they would be closed to a program that reads
// them as soon as it sees the update.
func shiftUpdates(plugins []volume.VolumePlugin) []volume.VolumePlugin {
	for i, plugin := range plugins {
		if slices.Contains(rewritten, plugin.GetPluginName()) {
			plugins[i] = updateShifting{plugin}
		}
	}
	return plugins
}

type updateShifting struct{ volume.VolumePlugin }

func (u updateShifting) NewMounter(spec *volume.Spec, pod *corev1.Pod) (volume.Mounter, error) {
	mounter, err := u.VolumePlugin.NewMounter(spec, pod)
	if err == nil && (hasOwnUsers(pod) || pod.Spec.RuntimeClassName != nil) {
		mounter = updateShiftingMounter{mounter, podinfo.Dir(string(pod.UID))}
	}
	return mounter, err
}

type updateShiftingMounter struct {
	volume.Mounter
	podDir string
}

func (m updateShiftingMounter) SetUp(args volume.MounterArgs) error {
	b, shifted := podusers.BlockOfVolume(m.podDir, m.GetPath())
	if !shifted {
		return m.Mounter.SetUp(args)
	}
	shift := func(id *int64, by idblock.Map) *int64 {
		if id == nil {
			return nil
		}
		stored, _ := by.ToNode(uint32(*id))
		return new(int64(stored))
	}
	args.FsUser, args.FsGroup = shift(args.FsUser, b.UIDs()), shift(args.FsGroup, b.GIDs())
	return idmap.CreateAs(b, func() error { return m.Mounter.SetUp(args) })
}
