package devices

import (
	"errors"
	"slices"

	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	"k8s.io/kubernetes/pkg/kubelet/checkpointmanager"
	checkpointerrors "k8s.io/kubernetes/pkg/kubelet/checkpointmanager/errors"
	"k8s.io/kubernetes/pkg/kubelet/cm/devicemanager/checkpoint"
)

// record is the kubelet's file of which pod has which device.
const record = "kubelet_internal_checkpoint"

// Reclaim frees the devices of all pods but those with these UIDs, before the
// kubelet reads its record. Upstream frees a deleted pod's devices only after
// it has admitted its first list of pods, and fails those that needed them.
func (k Kinds) Reclaim(running map[string]bool) error {
	store, err := checkpointmanager.NewCheckpointManager(api.DevicePluginPath)
	if err != nil {
		return err
	}
	stored := checkpoint.New(nil, nil)
	if err := store.GetCheckpoint(record, stored); errors.Is(err, checkpointerrors.ErrCheckpointNotFound) {
		return nil
	} else if err != nil {
		return err
	}
	held, offered := stored.GetData()
	held = slices.DeleteFunc(held, func(e checkpoint.PodDevicesEntry) bool {
		return k[e.ResourceName] != nil && !running[e.PodUID]
	})
	return store.CreateCheckpoint(record, checkpoint.New(held, offered))
}
