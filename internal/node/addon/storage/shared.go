package storage

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	volumehelpers "k8s.io/component-helpers/storage/volume"
)

// FolderLabel has, on a Node, the ID of its shared folder. Hosts that only have the
// same path have different IDs, so no pod finds an empty folder in place of its files.
const FolderLabel = "kelp/shared-folder"

const controlPlaneLabel = "node-role.kubernetes.io/control-plane"

// A place is where a volume's folder is, and which nodes reach it.
type place struct {
	provisioner, dir string
	// The nodes are those whose label has this value.
	label, value string
}

func (c *Controller) ownPlace() place {
	return place{Provisioner, c.Dir, corev1.LabelHostname, c.Node}
}

func (c *Controller) sharedPlace() place {
	return place{SharedProvisioner, c.SharedDir, FolderLabel, c.SharedID}
}

// managesShared reports whether this node makes and deletes shared volumes. A worker
// does not, since it may be gone when the claim goes.
func (c *Controller) managesShared() bool { return c.ControlPlane && c.SharedID != "" }

// placeFor says where this node is to make a claim's volume, if anywhere.
func (c *Controller) placeFor(ctx context.Context, claim *corev1.PersistentVolumeClaim, waitsForPod bool) (_ place, ours bool, _ error) {
	selected := claim.Annotations[volumehelpers.AnnSelectedNode]
	switch {
	case selected == "" && waitsForPod:
		return place{}, false, nil
	case claim.Annotations[volumehelpers.AnnStorageProvisioner] == SharedProvisioner:
		if c.ControlPlane && c.SharedID == "" {
			c.Events.Eventf(claim, corev1.EventTypeWarning, "ProvisioningFailed", "the control-plane node %s has no shared folder; set storage.sharedFolder in its config", c.Node)
		}
		return c.sharedPlace(), c.managesShared(), nil
	case selected != "" && isForManyNodes(claim) && c.SharedID != "":
		if shared, err := c.sharesFolder(ctx, selected); shared || err != nil {
			return c.sharedPlace(), c.managesShared() && err == nil, err
		}
	}
	// A class that binds at once selects no node. If several nodes then answer,
	// the first to create the volume has it.
	return c.ownPlace(), selected == "" || selected == c.Node, nil
}

func isForManyNodes(claim *corev1.PersistentVolumeClaim) bool {
	return slices.Contains(claim.Spec.AccessModes, corev1.ReadWriteMany) || slices.Contains(claim.Spec.AccessModes, corev1.ReadOnlyMany)
}

// sharesFolder reports whether the named node and a control-plane node both have this node's shared folder.
func (c *Controller) sharesFolder(ctx context.Context, name string) (bool, error) {
	nodes, err := c.API.CoreV1().Nodes().List(ctx, metav1.ListOptions{LabelSelector: FolderLabel + "=" + c.SharedID})
	if err != nil {
		return false, fmt.Errorf("list the nodes that have the shared folder: %w", err)
	}
	var named, managed bool
	for _, node := range nodes.Items {
		_, isControlPlane := node.Labels[controlPlaneLabel]
		named, managed = named || node.Name == name, managed || isControlPlane
	}
	return named && managed, nil
}

// announce tells a claim where its new volume is, and what that costs.
func (c *Controller) announce(claim *corev1.PersistentVolumeClaim, volume string, at place) {
	if at.provisioner == SharedProvisioner {
		c.Events.Eventf(claim, corev1.EventTypeNormal, "ProvisioningSucceeded", "Provisioned volume %s in the shared folder", volume)
		return
	}
	c.Events.Eventf(claim, corev1.EventTypeNormal, "ProvisioningSucceeded", "Provisioned volume %s on node %s", volume, c.Node)
	if c.HasPeers && isForManyNodes(claim) {
		c.Events.Eventf(claim, corev1.EventTypeWarning, "NotShared", "the volume is a folder of the node %s, so pods that use it can run only there; "+
			"for a volume that all nodes reach, set storage.sharedFolder in each host's config, and create the claim again", c.Node)
	}
}
