package kubelet

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	criapi "k8s.io/cri-api/pkg/apis"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/kubelet"
	"k8s.io/kubernetes/pkg/kubelet/cm"
	"k8s.io/kubernetes/pkg/kubelet/config"
	"k8s.io/kubernetes/pkg/kubelet/status"

	"kelp/internal/node/kubelet/devices"
)

// offerDevices gives the kubelet the config's devices while its container
// manager starts. Upstream admits pods from then on, and fails one for good if
// its device is not on offer yet.
func offerDevices(deps *kubelet.Dependencies, names []string) {
	if len(names) > 0 {
		wrapManager(deps, func(upstream cm.ContainerManager) cm.ContainerManager {
			return offeringManager{upstream, devices.Group(names)}
		})
	}
}

type offeringManager struct {
	cm.ContainerManager
	kinds devices.Kinds
}

func (m offeringManager) Start(ctx context.Context, node *corev1.Node, active cm.ActivePodsFunc, getNode cm.GetNodeFunc,
	sources config.SourcesReady, statuses status.PodStatusProvider, runtime criapi.RuntimeService, isolation bool,
) error {
	sandboxes, err := runtime.ListPodSandbox(ctx, &runtimeapi.PodSandboxFilter{
		State: &runtimeapi.PodSandboxStateValue{State: runtimeapi.PodSandboxState_SANDBOX_READY},
	})
	if err != nil {
		return err
	}
	running := map[string]bool{}
	for _, sandbox := range sandboxes {
		running[sandbox.GetMetadata().GetUid()] = true
	}
	if err := m.kinds.Reclaim(running); err != nil {
		// The kubelet, too, goes on without a record that it cannot read.
		klog.ErrorS(err, "Cannot free the devices of pods that are gone")
	}
	if err := m.ContainerManager.Start(ctx, node, active, getNode, sources, statuses, runtime, isolation); err != nil {
		return err
	}
	if err := m.kinds.Offer(ctx); err != nil {
		return err
	}
	// The kubelet asks for a plugin's devices after it has answered the registration.
	if err := wait.PollUntilContextTimeout(ctx, 5*time.Millisecond, 2*time.Minute, true, m.hasDevices); err != nil {
		return fmt.Errorf("the kubelet did not take the config's devices: %w", err)
	}
	return nil
}

func (m offeringManager) hasDevices(ctx context.Context) (bool, error) {
	_, allocatable, _ := m.GetDevicePluginResourceCapacity(klog.FromContext(ctx))
	for kind := range m.kinds {
		if count := allocatable[corev1.ResourceName(kind)]; count.IsZero() {
			return false, nil
		}
	}
	return true, nil
}
