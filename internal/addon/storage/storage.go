// Package storage provisions claims as folders in the node's data. A folder
// has no quota, so a claim's size is not enforced.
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

// Provisioner is the name by which a StorageClass asks for these volumes.
const Provisioner = "kelp/local"

// Controller provisions and deletes the volumes of one node.
type Controller struct {
	Node string
	// Dir holds one folder for each volume.
	Dir    string
	API    kubernetes.Interface
	Events record.EventRecorder

	claims  corelisters.PersistentVolumeClaimLister
	volumes corelisters.PersistentVolumeLister
	classes storagelisters.StorageClassLister
}

// Run works until ctx ends.
func (c *Controller) Run(ctx context.Context, factory informers.SharedInformerFactory) error {
	core := factory.Core().V1()
	c.claims, c.volumes = core.PersistentVolumeClaims().Lister(), core.PersistentVolumes().Lister()
	c.classes = factory.Storage().V1().StorageClasses().Lister()

	// A claim's key has a namespace, and a volume's has none.
	queue := workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[cache.ObjectName](100*time.Millisecond, time.Minute))
	context.AfterFunc(ctx, queue.ShutDown)
	enqueue := func(obj any) {
		if name, err := cache.ObjectToName(obj); err == nil {
			queue.Add(name)
		}
	}
	changes := cache.ResourceEventHandlerFuncs{AddFunc: enqueue, UpdateFunc: func(_, obj any) { enqueue(obj) }}
	for informer, handler := range map[cache.SharedIndexInformer]cache.ResourceEventHandler{
		core.PersistentVolumeClaims().Informer(): changes,
		core.PersistentVolumes().Informer():      changes,
		core.Pods().Informer():                   cache.ResourceEventHandlerFuncs{AddFunc: c.explainBlockVolumes},
	} {
		if _, err := informer.AddEventHandler(handler); err != nil {
			return err
		}
	}
	factory.Start(ctx.Done())
	factory.WaitForCacheSync(ctx.Done())

	for {
		name, stopped := queue.Get()
		if stopped {
			return nil
		}
		sync := c.provision
		if name.Namespace == "" {
			sync = c.reclaim
		}
		if err := sync(ctx, name); err != nil {
			klog.ErrorS(err, "Cannot provision or delete a volume; will retry", "object", name)
			queue.AddRateLimited(name)
		} else {
			queue.Forget(name)
		}
		queue.Done(name)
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
