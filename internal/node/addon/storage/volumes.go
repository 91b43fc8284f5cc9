package storage

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
	volumehelpers "k8s.io/component-helpers/storage/volume"

	"kelp/internal/sys/atomicfile"
	"kelp/internal/sys/mount"
)

// provision makes the volume of a claim that waits for one from this node.
func (c *Controller) provision(ctx context.Context, name cache.ObjectName) error {
	claim, err := c.claims.PersistentVolumeClaims(name.Namespace).Get(name.Name)
	if err != nil || claim.Spec.VolumeName != "" || claim.DeletionTimestamp != nil ||
		!slices.Contains([]string{Provisioner, SharedProvisioner}, claim.Annotations[volumehelpers.AnnStorageProvisioner]) {
		return nil
	}
	class, err := c.classes.Get(volumehelpers.GetPersistentVolumeClaimClass(claim))
	if err != nil {
		return err
	}
	at, ours, err := c.placeFor(ctx, claim, delaysBinding(class))
	if !ours {
		return err
	}
	if err := refusal(claim); err != nil {
		c.Events.Event(claim, corev1.EventTypeWarning, "ProvisioningFailed", err.Error())
		return nil
	}
	volume := c.volumeFor(claim, class, at)
	if _, err := c.volumes.Get(volume.Name); err == nil {
		return nil
	}
	if err = makeFolder(volume.Spec.Local.Path); err == nil {
		_, err = c.API.CoreV1().PersistentVolumes().Create(ctx, volume, metav1.CreateOptions{})
	}
	switch {
	case apierrors.IsAlreadyExists(err):
		return nil
	case err != nil:
		c.Events.Event(claim, corev1.EventTypeWarning, "ProvisioningFailed", err.Error())
		return err
	}
	c.announce(claim, volume.Name, at)
	return nil
}

func delaysBinding(class *storagev1.StorageClass) bool {
	return class.VolumeBindingMode != nil && *class.VolumeBindingMode == storagev1.VolumeBindingWaitForFirstConsumer
}

// refusal says why a folder cannot be what the claim asks for.
func refusal(claim *corev1.PersistentVolumeClaim) error {
	switch spec := claim.Spec; {
	case spec.VolumeMode != nil && *spec.VolumeMode == corev1.PersistentVolumeBlock:
		return errors.New(NoBlockDevices)
	case spec.DataSource != nil || spec.DataSourceRef != nil:
		return errors.New(Provisioner + " makes only empty volumes; remove dataSource, or install a CSI driver")
	case spec.Selector != nil:
		return errors.New(Provisioner + " makes no volume for a claim with a selector")
	}
	return nil
}

func (c *Controller) volumeFor(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, at place) *corev1.PersistentVolume {
	name := "pvc-" + string(claim.UID)
	policy := corev1.PersistentVolumeReclaimDelete
	if class.ReclaimPolicy != nil {
		policy = *class.ReclaimPolicy
	}
	return &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{
			volumehelpers.AnnDynamicallyProvisioned: at.provisioner,
			volumehelpers.AnnSelectedNode:           c.Node,
		}},
		Spec: corev1.PersistentVolumeSpec{
			PersistentVolumeSource:        corev1.PersistentVolumeSource{Local: &corev1.LocalVolumeSource{Path: filepath.Join(at.dir, name)}},
			Capacity:                      corev1.ResourceList{corev1.ResourceStorage: claim.Spec.Resources.Requests[corev1.ResourceStorage]},
			AccessModes:                   claim.Spec.AccessModes,
			PersistentVolumeReclaimPolicy: policy,
			StorageClassName:              class.Name,
			ClaimRef: &corev1.ObjectReference{
				APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID,
			},
			NodeAffinity: &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
				MatchExpressions: []corev1.NodeSelectorRequirement{{Key: at.label, Operator: corev1.NodeSelectorOpIn, Values: []string{at.value}}},
			}}}},
		},
	}
}

// makeFolder makes a folder that a pod can write to as any user. It is on disk
// before its volume exists: after a power cut, nothing would make it again.
func makeFolder(path string) error {
	if err := os.MkdirAll(path, 0o755); err != nil {
		return err
	}
	if err := os.Chmod(path, 0o777); err != nil {
		return err
	}
	volumes := filepath.Dir(path)
	return errors.Join(atomicfile.SyncDir(path), atomicfile.SyncDir(volumes), atomicfile.SyncDir(filepath.Dir(volumes)))
}

// removeFolder removes a volume's folder so that a power cut does not bring it back.
func removeFolder(dir, volume string) error {
	// A pod may have left a mount there, of the user's own files.
	if points, err := mount.Below(filepath.Join(dir, volume)); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	} else if len(points) > 0 {
		return fmt.Errorf("%s is a mount point, and kelp deletes nothing through a mount; unmount it with kelp shell, or restart the node", points[0])
	}
	if err := os.RemoveAll(filepath.Join(dir, volume)); err != nil {
		return err
	}
	if err := atomicfile.SyncDir(dir); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}

// reclaim deletes a volume of this node whose claim is gone, and the folder that
// this node made for a volume that another was quicker to create.
func (c *Controller) reclaim(ctx context.Context, name cache.ObjectName) error {
	volume, err := c.volumes.Get(name.Name)
	if err == nil && c.isElsewhere(volume) {
		_ = syscall.Rmdir(filepath.Join(c.Dir, volume.Name)) // Mostly there is none, and one with files stays.
	}
	if err != nil || !c.isReclaimable(volume) {
		return nil
	}
	// Data is about to go, so the cache's word is not enough.
	volume, err = c.API.CoreV1().PersistentVolumes().Get(ctx, name.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) || (err == nil && !c.isReclaimable(volume)) {
		return nil
	} else if err != nil {
		return err
	}
	// The folder comes from the volume's name, which has no slash, and not
	// from its path, which a user can set.
	if err := removeFolder(c.dirOf(volume), volume.Name); err != nil {
		c.Events.Event(volume, corev1.EventTypeWarning, "VolumeFailedDelete", err.Error())
		return err
	}
	err = c.API.CoreV1().PersistentVolumes().Delete(ctx, volume.Name, *metav1.NewPreconditionDeleteOptions(string(volume.UID)))
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

// reclaimDeleted removes the folder of a volume that was deleted before its
// claim. Upstream lets such a volume go the moment it is released, which reclaim
// may miss.
func (c *Controller) reclaimDeleted(ctx context.Context, dir string, name cache.ObjectName) error {
	// A new volume of that name has the folder now.
	if _, err := c.API.CoreV1().PersistentVolumes().Get(ctx, name.Name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
		return err
	}
	return removeFolder(dir, name.Name)
}

// isElsewhere reports whether another node made the volume, for its own pods.
func (c *Controller) isElsewhere(volume *corev1.PersistentVolume) bool {
	maker := volume.Annotations[volumehelpers.AnnSelectedNode]
	return volume.Annotations[volumehelpers.AnnDynamicallyProvisioned] == Provisioner && maker != "" && maker != c.Node &&
		volumehelpers.CheckNodeAffinity(volume, map[string]string{corev1.LabelHostname: c.Node}) != nil
}

// dirOf returns the folder above a volume that is this node's to delete, and else "".
func (c *Controller) dirOf(volume *corev1.PersistentVolume) string {
	switch provisioner := volume.Annotations[volumehelpers.AnnDynamicallyProvisioned]; {
	case provisioner == Provisioner && volume.Annotations[volumehelpers.AnnSelectedNode] == c.Node:
		return c.Dir
	case provisioner == SharedProvisioner && c.managesShared() && volume.Spec.NodeAffinity != nil &&
		volumehelpers.CheckNodeAffinity(volume, map[string]string{FolderLabel: c.SharedID}) == nil:
		return c.SharedDir
	}
	return ""
}

func (c *Controller) isReclaimable(volume *corev1.PersistentVolume) bool {
	return c.dirOf(volume) != "" &&
		volume.Status.Phase == corev1.VolumeReleased &&
		volume.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
}
