package kubelet

import (
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"
	podutil "k8s.io/kubernetes/pkg/api/v1/pod"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/podstop"
	"kelp/internal/sys/atomicfile"
)

// interruptedFile lists the containers whose exit code 0 must not count as a
// success, for as long as the runtime has them.
const interruptedFile = nodefs.Data + "/interrupted-containers"

func loadInterrupted() []string {
	data, _ := os.ReadFile(interruptedFile) // Mostly there is none.
	return strings.Fields(string(data))
}

// lastStop is what the node's last stop did to its containers.
type lastStop struct {
	// latest has the last container of each name, by pod.
	latest map[types.UID]map[string]*runtimeapi.ContainerStatus
	// interrupted has the IDs of those that were still running.
	interrupted map[string]bool
}

// readLastStop returns nil if the node was not stopped in good order.
func readLastStop(ctx context.Context) (*lastStop, error) {
	began, ok := podstop.Began()
	if !ok {
		return nil, nil
	}
	conn, err := dialRuntime()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	runtime := runtimeapi.NewRuntimeServiceClient(conn)
	all, err := runtime.ListContainers(ctx, &runtimeapi.ListContainersRequest{})
	if err != nil {
		return nil, fmt.Errorf("list the last run's containers: %w", err)
	}
	s := &lastStop{map[types.UID]map[string]*runtimeapi.ContainerStatus{}, map[string]bool{}}
	earlier := loadInterrupted()
	for _, c := range all.Containers {
		answer, err := runtime.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: c.Id})
		if err != nil {
			return nil, fmt.Errorf("read how the last run's containers ended: %w", err)
		}
		if answer.Status.FinishedAt >= began.UnixNano() || slices.Contains(earlier, c.Id) {
			s.interrupted[c.Id] = true
		}
		uid, name := types.UID(c.Labels[kubelettypes.KubernetesPodUIDLabel]), c.GetMetadata().GetName()
		if s.latest[uid] == nil {
			s.latest[uid] = map[string]*runtimeapi.ContainerStatus{}
		}
		if s.latest[uid][name].GetCreatedAt() < c.CreatedAt {
			s.latest[uid][name] = answer.Status
		}
	}
	return s, nil
}

// endAttempt fails a pod whose one attempt the stop cut short, in the words of
// upstream's node shutdown, and reports whether it did. Its Job, if any, then
// makes another. Any other pod starts again in place.
func (s *lastStop) endAttempt(pod *corev1.Pod) bool {
	if s == nil || podutil.IsPodTerminal(pod) || !isOneAttempt(pod) || !s.cutShort(pod) {
		return false
	}
	const message = "Pod was terminated in response to imminent node shutdown."
	status := &pod.Status
	status.Phase, status.Reason, status.Message = corev1.PodFailed, "Terminated", message
	podutil.UpdatePodCondition(status, &corev1.PodCondition{
		Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue, Reason: corev1.PodReasonTerminationByKubelet, Message: message,
	})
	// A Job's podFailurePolicy reads the exit codes as soon as the pod has failed.
	for _, statuses := range [][]corev1.ContainerStatus{status.InitContainerStatuses, status.ContainerStatuses} {
		for i := range statuses {
			if c := s.latest[pod.UID][statuses[i].Name]; c.GetFinishedAt() != 0 && statuses[i].State.Terminated == nil {
				if s.interrupted[c.Id] {
					denySuccess(c)
				}
				statuses[i].Started, statuses[i].State = new(false), corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{
					ExitCode: c.ExitCode, Reason: c.Reason, ContainerID: "containerd://" + c.Id,
					StartedAt: metav1.NewTime(time.Unix(0, c.StartedAt)), FinishedAt: metav1.NewTime(time.Unix(0, c.FinishedAt)),
				}}
			}
		}
	}
	return true
}

// isOneAttempt counts in a Job's pod that could restart in place: each of its
// containers would then use up one of the Job's retries.
func isOneAttempt(pod *corev1.Pod) bool {
	owner := metav1.GetControllerOf(pod)
	return pod.Spec.RestartPolicy == corev1.RestartPolicyNever || owner != nil && owner.APIVersion == "batch/v1" && owner.Kind == "Job"
}

// cutShort is false for a pod whose work was done, though a sidecar still ran.
func (s *lastStop) cutShort(pod *corev1.Pod) bool {
	latest := s.latest[pod.UID]
	interrupted := func(c *runtimeapi.ContainerStatus) bool { return s.interrupted[c.GetId()] }
	return slices.ContainsFunc(slices.Collect(maps.Values(latest)), interrupted) &&
		slices.ContainsFunc(pod.Spec.Containers, func(c corev1.Container) bool {
			return latest[c.Name].GetFinishedAt() == 0 || interrupted(latest[c.Name])
		})
}

// release leaves their true exit codes to those of a pod's containers on which
// nothing depends any more. The pod is as the API has it.
func (s *lastStop) release(pod *corev1.Pod) {
	if s == nil {
		return
	}
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if pod.Status.Phase == corev1.PodSucceeded || podutil.ContainerShouldRestart(c, pod.Spec, 0) {
			delete(s.interrupted, s.latest[pod.UID][c.Name].GetId())
		}
	}
	// These had ended, and the kubelet had said so, before the stop reached them.
	for _, c := range pod.Status.ContainerStatuses {
		if ended := c.State.Terminated; ended != nil && ended.ExitCode == 0 {
			delete(s.interrupted, strings.TrimPrefix(ended.ContainerID, "containerd://"))
		}
	}
}

// close replaces the record of the stop by the list that the kubelet's runtime reads.
func (s *lastStop) close() error {
	if s != nil {
		if ids := slices.Sorted(maps.Keys(s.interrupted)); !slices.Equal(ids, loadInterrupted()) {
			if err := atomicfile.Write(interruptedFile, []byte(strings.Join(ids, "\n")), 0o600); err != nil {
				return fmt.Errorf("record which containers the last stop cut short: %w", err)
			}
		}
	}
	return podstop.Forget()
}
