package kubelet

import (
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/component-helpers/storage/ephemeral"
	podutil "k8s.io/kubernetes/pkg/api/v1/pod"
	"k8s.io/kubernetes/pkg/kubelet"
	"k8s.io/kubernetes/pkg/kubelet/cm"

	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/node/runtime/podinfo"
	"kelp/internal/sys/subpath"
)

// lookupTimeout bounds the requests to the API server that one pod's sync adds.
const lookupTimeout = 10 * time.Second

// describeIsolatedPods tells the runtime about each pod that may be isolated,
// and warns a pod of what its isolation cannot give it.
func describeIsolatedPods(deps *kubelet.Dependencies) {
	d := &describer{deps: deps, writers: map[types.UID]writer{}}
	wrapManager(deps, func(upstream cm.ContainerManager) cm.ContainerManager { return describingManager{upstream, d} })
}

type describingManager struct {
	cm.ContainerManager
	describer *describer
}

func (m describingManager) NewPodContainerManager() cm.PodContainerManager {
	return describingPods{m.ContainerManager.NewPodContainerManager(), m.describer}
}

type describingPods struct {
	cm.PodContainerManager
	describer *describer
}

// Exists is a call that every sync makes with the whole pod, before its sandbox.
func (p describingPods) Exists(pod *corev1.Pod) bool {
	ctx, cancel := context.WithTimeout(context.Background(), lookupTimeout)
	defer cancel()
	if err := p.describer.describe(ctx, pod); err != nil {
		p.describer.warn(pod, "FailedPrepareIsolation", "Describe the pod to the runtime: %v", err)
	}
	exists := p.PodContainerManager.Exists(pod)
	p.describer.warnOfOtherWriters(ctx, pod)
	p.describer.warnOfIdleAnnotation(pod)
	return exists
}

type describer struct {
	deps *kubelet.Dependencies

	mu sync.Mutex
	// writers are the node's pods that may write to a claim or a hostPath.
	writers map[types.UID]writer
}

type writer struct {
	pod     corev1.ObjectReference
	gVisor  bool
	volumes []string
}

func (d *describer) warn(pod *corev1.Pod, reason, format string, args ...any) {
	d.deps.Recorder.Eventf(pod, corev1.EventTypeWarning, reason, format, args...)
}

func inGVisor(pod *corev1.Pod) bool {
	return pod.Spec.RuntimeClassName != nil && *pod.Spec.RuntimeClassName == config.GVisorHandler
}

func hasOwnUsers(pod *corev1.Pod) bool { return pod.Spec.HostUsers != nil && !*pod.Spec.HostUsers }

func (d *describer) describe(ctx context.Context, pod *corev1.Pod) (err error) {
	dir := podinfo.Dir(string(pod.UID))
	if (pod.Spec.RuntimeClassName == nil && !hasOwnUsers(pod)) || podinfo.Exists(dir) {
		return nil
	}
	info := summarize(pod)
	var apart []string
	if pod.Spec.RuntimeClassName != nil {
		info.Shares, apart = planShares(pod, func(v corev1.Volume) bool {
			own, failed := d.isOwnClaim(ctx, pod, v)
			err = errors.Join(err, failed)
			return own
		})
	}
	if err != nil {
		return err
	}
	for _, volume := range apart {
		if inGVisor(pod) {
			d.warn(pod, "LocksNotShared", "Several mounts of this gVisor pod can write to %s, and do not see each other's file locks, which can corrupt a database. "+
				"They do on an emptyDir or a ReadWriteOnce claim of kelp's StorageClass, if all have the same subPath", volume)
		}
	}
	return podinfo.Write(dir, info)
}

// summarize returns what a pod's block of IDs depends on.
func summarize(pod *corev1.Pod) podinfo.Pod {
	info := podinfo.Pod{RunsOnce: pod.Spec.RestartPolicy == corev1.RestartPolicyNever}
	var ids []*int64
	if s := pod.Spec.SecurityContext; s != nil {
		ids = append(ids, s.RunAsUser, s.RunAsGroup, s.FSGroup)
		for _, group := range s.SupplementalGroups {
			ids = append(ids, &group)
		}
	}
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		info.Containers, info.Images = append(info.Containers, c.Name), append(info.Images, c.Image)
		if s := c.SecurityContext; s != nil {
			ids = append(ids, s.RunAsUser, s.RunAsGroup)
		}
	}
	for _, id := range ids {
		if id != nil {
			info.IDs = append(info.IDs, uint32(*id))
		}
	}
	for _, v := range pod.Spec.Volumes {
		if v.PersistentVolumeClaim != nil {
			info.Claims = append(info.Claims, pod.Namespace+"/"+v.PersistentVolumeClaim.ClaimName)
		} else if v.Image != nil {
			info.Images = append(info.Images, v.Image.Reference)
		}
	}
	return info
}

// isOwnClaim reports whether v is a claim that is meant for one pod at a time,
// and that no program of the host can reach.
func (d *describer) isOwnClaim(ctx context.Context, pod *corev1.Pod, v corev1.Volume) (bool, error) {
	name := ephemeral.VolumeClaimName(pod, &v)
	if v.PersistentVolumeClaim != nil {
		name = v.PersistentVolumeClaim.ClaimName
	} else if v.Ephemeral == nil {
		return false, nil
	}
	api := d.deps.KubeClient.CoreV1()
	claim, err := api.PersistentVolumeClaims(pod.Namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil || slices.Contains(claim.Spec.AccessModes, corev1.ReadWriteMany) {
		return false, err
	}
	volume, err := api.PersistentVolumes().Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{})
	return err == nil && volume.Spec.Local != nil && subpath.Within(volume.Spec.Local.Path, nodefs.Volumes), err
}

// warnOfOtherWriters warns two pods that can write to the same files, if one has
// a kernel of its own. It does so once, when it first sees the second.
func (d *describer) warnOfOtherWriters(ctx context.Context, pod *corev1.Pod) {
	own := writer{pod: corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID}, gVisor: inGVisor(pod)}
	for key, v := range usedVolumes(pod) {
		if (v.PersistentVolumeClaim != nil || v.HostPath != nil) && slices.ContainsFunc(v.uses, func(u use) bool { return u.writes }) {
			own.volumes = append(own.volumes, key)
		}
	}
	for _, other := range d.addWriter(own) {
		i := slices.IndexFunc(own.volumes, func(key string) bool { return slices.Contains(other.volumes, key) })
		if i < 0 || (!own.gVisor && !other.gVisor) {
			continue
		}
		now, err := d.deps.KubeClient.CoreV1().Pods(other.pod.Namespace).Get(ctx, other.pod.Name, metav1.GetOptions{})
		// A node may read only its present pods.
		if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) || (err == nil && (now.UID != other.pod.UID || podutil.IsPodTerminal(now))) {
			continue
		}
		for _, to := range []writer{own, other} {
			d.deps.Recorder.Eventf(&to.pod, corev1.EventTypeWarning, "LocksNotShared", "Two pods can write to %s. File locks do not reach from a gVisor pod to another pod, "+
				"which can corrupt a database, and a gVisor pod may miss the other's changes. Mount it read-only in one of them", own.volumes[i])
		}
	}
}

// addWriter returns the other writers, if w is a new one.
func (d *describer) addWriter(w writer) []writer {
	d.mu.Lock()
	defer d.mu.Unlock()
	if _, known := d.writers[w.pod.UID]; known || len(w.volumes) == 0 {
		return nil
	}
	maps.DeleteFunc(d.writers, func(uid types.UID, _ writer) bool {
		_, err := os.Stat(podinfo.Dir(string(uid)))
		return errors.Is(err, os.ErrNotExist)
	})
	others := slices.Collect(maps.Values(d.writers))
	// The kubelet makes this folder next. Until then the pod would pass for gone.
	_ = os.MkdirAll(podinfo.Dir(string(w.pod.UID)), 0o750)
	d.writers[w.pod.UID] = w
	return others
}

// warnOfIdleAnnotation repeats the API server's warning, which only the pod's
// creator gets, and that is mostly a controller.
func (d *describer) warnOfIdleAnnotation(pod *corev1.Pod) {
	value, set := pod.Annotations[config.UserNamespaceAnnotation]
	if set && value != "false" && (value != "true" || pod.Spec.RuntimeClassName == nil) && !hasOwnUsers(pod) && pod.Status.StartTime == nil {
		d.warn(pod, "NoUserNamespace", `The annotation %s has no effect unless its value is "true" and the pod has runtimeClassName: %s`,
			config.UserNamespaceAnnotation, config.GVisorHandler)
	}
}
