package kubelet

import (
	"path/filepath"
	"slices"

	"github.com/moby/sys/mountinfo"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/record"
	"k8s.io/kubernetes/pkg/volume"

	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/mount"
	"kelp/internal/sys/subpath"
)

// localPlugin is all that upstream's plugin for local volumes is.
type localPlugin interface {
	volume.PersistentVolumePlugin
	volume.BlockVolumePlugin
	volume.NodeExpandableVolumePlugin
	volume.DeviceMountableVolumePlugin
}

// csiPlugin is all that upstream's plugin for CSI volumes is.
type csiPlugin interface {
	volume.AttachableVolumePlugin
	volume.BlockVolumePlugin
	volume.NodeExpandableVolumePlugin
}

// spareUserMounts keeps a pod's fsGroup off the files in a user's mount, whose
// group and mode upstream would change. These two plugins can lead there.
func spareUserMounts(plugins []volume.VolumePlugin, hasMounts bool) []volume.VolumePlugin {
	if !hasMounts {
		return plugins
	}
	for i, plugin := range plugins {
		switch plugin.GetPluginName() {
		case "kubernetes.io/local-volume":
			plugins[i] = sparingLocal{plugin.(localPlugin)}
		case "kubernetes.io/csi":
			plugins[i] = sparingCSI{plugin.(csiPlugin)}
		}
	}
	return plugins
}

type sparingLocal struct{ localPlugin }

func (s sparingLocal) NewMounter(spec *volume.Spec, pod *corev1.Pod) (volume.Mounter, error) {
	pv := spec.PersistentVolume
	mounter, err := s.localPlugin.NewMounter(spec, pod)
	if err != nil || pv == nil || pv.Spec.Local == nil {
		return mounter, err
	}
	return adjustedMounter{mounter, func(args *volume.MounterArgs) error {
		// Upstream's bind leaves out the mounts below the volume, whatever its options.
		users, err := holdsUserFiles(pv.Spec.Local.Path, false)
		if users {
			args.FsGroup = nil
			reportSkippedGroup(args.Recorder, pod, spec)
		}
		return err
	}}, nil
}

type sparingCSI struct{ csiPlugin }

func (s sparingCSI) NewMounter(spec *volume.Spec, pod *corev1.Pod) (volume.Mounter, error) {
	mounter, err := s.csiPlugin.NewMounter(spec, pod)
	if err != nil {
		return nil, err
	}
	return adjustedMounter{mounter, func(args *volume.MounterArgs) error {
		// Where the volume is shows only once its driver has mounted it.
		upstream := volume.NewVolumeOwnership(mounter, mounter.GetPath(), args.FsGroup, args.FSGroupChangePolicy, nil)
		args.VolumeOwnershipApplicator = sparingOwnership{upstream, mounter.GetPath(), func() { reportSkippedGroup(args.Recorder, pod, spec) }}
		return nil
	}}, nil
}

type sparingOwnership struct {
	volume.VolumeOwnershipChanger
	dir     string
	skipped func()
}

func (o sparingOwnership) ChangePermissions() error {
	users, err := holdsUserFiles(o.dir, true)
	if err != nil {
		return err
	} else if users {
		o.skipped()
		return nil
	}
	return o.VolumeOwnershipChanger.ChangePermissions()
}

// adjustedMounter lets adjust change how a pod with an fsGroup gets the volume.
type adjustedMounter struct {
	volume.Mounter
	adjust func(*volume.MounterArgs) error
}

func (m adjustedMounter) SetUp(args volume.MounterArgs) error {
	if args.FsGroup != nil {
		if err := m.adjust(&args); err != nil {
			return err
		}
	}
	return m.Mounter.SetUp(args)
}

func reportSkippedGroup(events record.EventRecorder, pod *corev1.Pod, spec *volume.Spec) {
	if events != nil {
		events.Eventf(pod, corev1.EventTypeWarning, "FSGroupNotApplied", "volume %q has files of the host's, and kelp changes no owner or mode in a --mount or a shared folder; "+
			"the pod can use them as far as their modes allow, or as root, which owns your files", spec.Name())
	}
}

// holdsUserFiles reports whether path, or if asked a mount below it, shows files
// of a user's mount. It goes by where the files really are, since links and bind
// mounts give them other paths.
func holdsUserFiles(path string, below bool) (bool, error) {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return false, err
	}
	table, err := mount.ReadTable()
	if err != nil {
		return false, err
	}
	data, err := table.Locate(nodefs.Var)
	if err != nil {
		return false, err
	}
	isUsers := func(o mount.Origin) bool {
		return !o.Within(data) && slices.ContainsFunc(table, func(m *mountinfo.Info) bool {
			return subpath.Within(filepath.Dir(m.Mountpoint), nodefs.Mounts) && mount.Shown(m).Device == o.Device
		})
	}
	top, err := table.Locate(path)
	return err == nil && isUsers(top) || below && slices.ContainsFunc(table, func(m *mountinfo.Info) bool {
		return subpath.Within(m.Mountpoint, path) && isUsers(mount.Shown(m))
	}), err
}
