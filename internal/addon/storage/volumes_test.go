package storage

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestOnlyOwnReleasedVolumesAreDeleted(t *testing.T) {
	c := &Controller{Node: "a", Dir: "/volumes"}
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{UID: "1"}}
	released := func(by *Controller, class storagev1.StorageClass) *corev1.PersistentVolume {
		volume := by.volumeFor(claim, &class)
		volume.Status.Phase = corev1.VolumeReleased
		return volume
	}
	if !c.isReclaimable(released(c, storagev1.StorageClass{})) {
		t.Error("a released volume would stay")
	}
	bound, foreign := released(c, storagev1.StorageClass{}), released(c, storagev1.StorageClass{})
	bound.Status.Phase, foreign.Annotations = corev1.VolumeBound, nil
	for name, volume := range map[string]*corev1.PersistentVolume{
		"bound":          bound,
		"the user's own": foreign,
		"another node's": released(&Controller{Node: "b"}, storagev1.StorageClass{}),
		"retained":       released(c, storagev1.StorageClass{ReclaimPolicy: new(corev1.PersistentVolumeReclaimRetain)}),
	} {
		if c.isReclaimable(volume) {
			t.Errorf("a volume that is %s would be deleted", name)
		}
	}
}
