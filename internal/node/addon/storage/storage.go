// Package storage provisions claims as folders in the node's data, or in a folder
// that several nodes share. A folder has no quota, so a claim's size is not enforced.
package storage

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	corelisters "k8s.io/client-go/listers/core/v1"
	storagelisters "k8s.io/client-go/listers/storage/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"
)

// The names by which a StorageClass asks for volumes on one node, and in the shared folder.
const Provisioner, SharedProvisioner = "kelp/local", "kelp/shared"

// Controller provisions and deletes the volumes of one node.
type Controller struct {
	Node string
	// ControlPlane is set unless the node is a worker, and HasPeers if there can be other nodes.
	ControlPlane, HasPeers bool
	// Dir holds one folder for each of the node's own volumes, and SharedDir for each shared one.
	Dir, SharedDir string
	// SharedID is the node's FolderLabel, and empty if it has no shared folder.
	SharedID string
	API      kubernetes.Interface
	Events   record.EventRecorder

	claims  corelisters.PersistentVolumeClaimLister
	volumes corelisters.PersistentVolumeLister
	classes storagelisters.StorageClassLister
}

// task names a claim, which has a namespace, or a volume, which has none.
type task struct {
	name cache.ObjectName
	// deletedFrom is the folder above a volume that was reclaimable as it went.
	deletedFrom string
}

// Run works until ctx ends.
func (c *Controller) Run(ctx context.Context, factory informers.SharedInformerFactory) error {
	core := factory.Core().V1()
	c.claims, c.volumes = core.PersistentVolumeClaims().Lister(), core.PersistentVolumes().Lister()
	c.classes = factory.Storage().V1().StorageClasses().Lister()

	queue := workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[task](100*time.Millisecond, time.Minute))
	context.AfterFunc(ctx, queue.ShutDown)
	enqueue := func(obj any) {
		if name, err := cache.ObjectToName(obj); err == nil {
			queue.Add(task{name: name})
		}
	}
	changes := cache.ResourceEventHandlerFuncs{AddFunc: enqueue, UpdateFunc: func(_, obj any) { enqueue(obj) }}
	volumeChanges := changes
	volumeChanges.DeleteFunc = func(obj any) {
		// A tombstone is passed over: the volume's policy may have changed unseen.
		if volume, ok := obj.(*corev1.PersistentVolume); ok && c.isReclaimable(volume) {
			queue.Add(task{name: cache.MetaObjectToName(volume), deletedFrom: c.dirOf(volume)})
		}
	}
	for informer, handler := range map[cache.SharedIndexInformer]cache.ResourceEventHandler{
		core.PersistentVolumeClaims().Informer(): changes,
		core.PersistentVolumes().Informer():      volumeChanges,
		core.Pods().Informer():                   cache.ResourceEventHandlerFuncs{AddFunc: c.explainBlockVolumes},
	} {
		if _, err := informer.AddEventHandler(handler); err != nil {
			return err
		}
	}
	factory.Start(ctx.Done())
	factory.WaitForCacheSync(ctx.Done())

	for {
		next, stopped := queue.Get()
		if stopped {
			return nil
		}
		sync := c.provision
		if next.deletedFrom != "" {
			sync = func(ctx context.Context, name cache.ObjectName) error {
				return c.reclaimDeleted(ctx, next.deletedFrom, name)
			}
		} else if next.name.Namespace == "" {
			sync = c.reclaim
		}
		if err := sync(ctx, next.name); err != nil {
			klog.ErrorS(err, "Cannot provision or delete a volume; will retry", "object", next.name)
			queue.AddRateLimited(next)
		} else {
			queue.Forget(next)
		}
		queue.Done(next)
	}
}

// NoBlockDevices is why block volumes cannot work.
const NoBlockDevices = "block volumes cannot work on a rootless node, since only the host's root may open a block device; use a claim with volumeMode: Filesystem"

// explainBlockVolumes tells a pod why it will wait for ever. It may never be
// scheduled, so the kubelet cannot.
func (c *Controller) explainBlockVolumes(obj any) {
	pod, ok := obj.(*corev1.Pod)
	if !ok || pod.Status.Phase != corev1.PodPending || (pod.Spec.NodeName != "" && pod.Spec.NodeName != c.Node) {
		return
	}
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		for _, device := range container.VolumeDevices {
			c.Events.Eventf(pod, corev1.EventTypeWarning, "UnsupportedVolume", "volume %q: %s", device.Name, NoBlockDevices)
		}
	}
}
