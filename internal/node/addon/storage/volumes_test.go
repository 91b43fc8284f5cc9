package storage

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/client-go/tools/record"
)

func TestOnlyOwnReleasedVolumesAreDeleted(t *testing.T) {
	c := &Controller{Node: "a", Dir: "/volumes"}
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{UID: "1"}}
	released := func(by *Controller, class storagev1.StorageClass) *corev1.PersistentVolume {
		volume := by.volumeFor(claim, &class, by.ownPlace())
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

func TestNoFolderIsLeftBehindAndNoneIsLost(t *testing.T) {
	const keep, remove = corev1.PersistentVolumeReclaimRetain, corev1.PersistentVolumeReclaimDelete
	for name, test := range map[string]struct {
		event         watch.EventType
		maker         string
		phase         corev1.PersistentVolumePhase
		policy        corev1.PersistentVolumeReclaimPolicy
		empty, remade bool
		stays         bool
	}{
		"deleted before its claim":   {event: watch.Deleted, maker: "a", phase: corev1.VolumeReleased, policy: remove},
		"deleted and made anew":      {event: watch.Deleted, maker: "a", phase: corev1.VolumeReleased, policy: remove, remade: true, stays: true},
		"deleted and retained":       {event: watch.Deleted, maker: "a", phase: corev1.VolumeReleased, policy: keep, stays: true},
		"deleted under a live claim": {event: watch.Deleted, maker: "a", phase: corev1.VolumeBound, policy: remove, stays: true},
		"won by another node":        {event: watch.Modified, maker: "b", phase: corev1.VolumeBound, policy: remove, empty: true},
		"another's, with files here": {event: watch.Modified, maker: "b", phase: corev1.VolumeBound, policy: remove, stays: true},
		"won by this node":           {event: watch.Modified, maker: "a", phase: corev1.VolumeBound, policy: remove, empty: true, stays: true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				api, events := fake.NewSimpleClientset(), watch.NewFake()
				api.PrependWatchReactor("persistentvolumes", clienttesting.DefaultWatchReactor(events, nil))
				c := &Controller{Node: "a", Dir: t.TempDir(), API: api, Events: &record.FakeRecorder{}}
				go func() {
					if err := c.Run(t.Context(), informers.NewSharedInformerFactory(api, 0)); err != nil {
						t.Error(err)
					}
				}()
				time.Sleep(time.Minute)

				claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{UID: "1"}}
				maker := &Controller{Node: test.maker, Dir: c.Dir}
				volume := maker.volumeFor(claim, &storagev1.StorageClass{ReclaimPolicy: &test.policy}, maker.ownPlace())
				folder := volume.Spec.Local.Path
				err := makeFolder(folder)
				if !test.empty {
					err = errors.Join(err, os.WriteFile(filepath.Join(folder, "data"), nil, 0o600))
				}
				if test.remade {
					err = errors.Join(err, api.Tracker().Add(volume))
				}
				if err != nil {
					t.Fatal(err)
				}
				events.Add(volume.DeepCopy())
				volume.Status.Phase = test.phase
				events.Action(test.event, volume)
				time.Sleep(time.Minute)
				if _, err := os.Stat(folder); (err == nil) != test.stays {
					t.Errorf("the folder should stay: %t; got %v", test.stays, err)
				}
			})
		})
	}
}

func TestSharedVolumesAreDeletedByAControlPlaneWithTheirFolder(t *testing.T) {
	maker := &Controller{Node: "gone", SharedID: "one"}
	volume := maker.volumeFor(&corev1.PersistentVolumeClaim{}, &storagev1.StorageClass{}, maker.sharedPlace())
	volume.Status.Phase = corev1.VolumeReleased
	for _, c := range []struct {
		controlPlane bool
		id           string
		want         bool
	}{{true, "one", true}, {false, "one", false}, {true, "other", false}, {true, "", false}} {
		node := &Controller{Node: "gone", Dir: "/own", SharedDir: "/shared", ControlPlane: c.controlPlane, SharedID: c.id}
		if got := node.isReclaimable(volume); got != c.want {
			t.Errorf("%+v: got %t", c, got)
		}
	}
}
