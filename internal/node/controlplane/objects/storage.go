package objects

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"

	"kelp/internal/contract/plan"
	"kelp/internal/node/addon/storage"
	"kelp/internal/node/component/client"
)

// peerClasses are the names of the default class in kind and minikube, in k3s, and in Docker Desktop.
var peerClasses = []string{"standard", "local-path", "hostpath"}

// classWait gives a manifest that has a claim time to bring the claim's class too.
const classWait = 2 * time.Second

func ensureStorageClass(ctx context.Context, api kubernetes.Interface) error {
	classes, err := api.StorageV1().StorageClasses().List(ctx, metav1.ListOptions{Limit: 1, FieldSelector: "metadata.name!=" + sharedClass})
	if err != nil || len(classes.Items) > 0 {
		return err // The user may have replaced the class.
	}
	class := storageClass("local")
	class.Annotations = map[string]string{"storageclass.kubernetes.io/is-default-class": "true"}
	return ensure(ctx, api.StorageV1().StorageClasses(), class)
}

const sharedClass = "shared"

func ensureSharedClass(ctx context.Context, n *plan.Node, api kubernetes.Interface) error {
	if n.SharedFolderID == "" {
		return nil
	}
	class := storageClass(sharedClass)
	class.Provisioner, class.VolumeBindingMode = storage.SharedProvisioner, new(storagev1.VolumeBindingImmediate)
	return ensure(ctx, api.StorageV1().StorageClasses(), class)
}

// AddPeerClasses makes one of peerClasses once a claim waits for it, until ctx ends.
// Until then the name is free for a class of the user's.
func AddPeerClasses(ctx context.Context, api kubernetes.Interface) error {
	claims := informers.NewSharedInformerFactory(api, time.Minute).Core().V1().PersistentVolumeClaims().Informer()
	return client.Reconcile(ctx, claims, "make a claim's StorageClass", func(claim *corev1.PersistentVolumeClaim) error {
		name := claim.Spec.StorageClassName
		if name == nil || !slices.Contains(peerClasses, *name) {
			return nil
		}
		// Its time of creation is rounded down to a second.
		time.Sleep(min(classWait, time.Until(claim.CreationTimestamp.Add(classWait+time.Second))))
		now, exists, err := claims.GetStore().Get(claim)
		if !exists || now.(*corev1.PersistentVolumeClaim).Spec.VolumeName != "" {
			return err
		}
		return ensure(ctx, api.StorageV1().StorageClasses(), storageClass(*name))
	})
}

func storageClass(name string) *storagev1.StorageClass {
	return &storagev1.StorageClass{
		ObjectMeta:        metav1.ObjectMeta{Name: name},
		Provisioner:       storage.Provisioner,
		ReclaimPolicy:     new(corev1.PersistentVolumeReclaimDelete),
		VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer),
	}
}
