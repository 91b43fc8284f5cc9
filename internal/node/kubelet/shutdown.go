package kubelet

import (
	"context"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	criapi "k8s.io/cri-api/pkg/apis"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	podutil "k8s.io/kubernetes/pkg/api/v1/pod"
	"k8s.io/kubernetes/pkg/kubelet"
	"k8s.io/kubernetes/pkg/kubelet/cm"
	kubecontainer "k8s.io/kubernetes/pkg/kubelet/container"
	kubetypes "k8s.io/kubernetes/pkg/kubelet/types"

	"kelp/internal/contract/podstop"
)

// What StopPods needs to know of a container, and the kubelet does not record.
const (
	// turnAnnotation orders a pod's sidecars. Other containers have turn 0.
	turnAnnotation     = "kelp/stop-turn"
	criticalAnnotation = "kelp/critical"
)

// prepareForShutdown fits the kubelet for StopPods. Upstream's own shutdown
// needs logind, and fails every pod, so that no bare pod would run again.
func prepareForShutdown(deps *kubelet.Dependencies) {
	wrapManager(deps, func(upstream cm.ContainerManager) cm.ContainerManager {
		// By now upstream has connected to the runtime, and made no use of it.
		deps.RemoteRuntimeService = shutdownRuntime{deps.RemoteRuntimeService, podstop.Began, loadInterrupted()}
		return annotatingManager{upstream}
	})
}

type annotatingManager struct{ cm.ContainerManager }

// GetResources is the one call that sees a container's pod and can annotate it.
func (m annotatingManager) GetResources(ctx context.Context, pod *corev1.Pod, container *corev1.Container) (*kubecontainer.RunContainerOptions, error) {
	options, err := m.ContainerManager.GetResources(ctx, pod, container)
	if err != nil {
		return nil, err
	}
	inits := pod.Spec.InitContainers
	if i := slices.IndexFunc(inits, func(c corev1.Container) bool { return c.Name == container.Name }); i >= 0 && podutil.IsRestartableInitContainer(container) {
		options.Annotations = append(options.Annotations, kubecontainer.Annotation{Name: turnAnnotation, Value: strconv.Itoa(len(inits) - i)})
	}
	if pod.Spec.Priority != nil && kubetypes.IsCriticalPodBasedOnPriority(*pod.Spec.Priority) {
		options.Annotations = append(options.Annotations, kubecontainer.Annotation{Name: criticalAnnotation, Value: "true"})
	}
	return options, nil
}

// shutdownRuntime is the runtime as the kubelet sees it. The kubelet runs on
// while the pods stop, since it shares a process with DNS and kube-proxy, which
// their hooks need. It must neither meddle nor take their exits for results.
type shutdownRuntime struct {
	criapi.RuntimeService
	stopBegan func() (time.Time, bool)
	// interrupted has the IDs of containers that an earlier stop cut short.
	interrupted []string
}

// interruptedExitCode is that of a program which SIGTERM ended.
const interruptedExitCode = 143

func (r shutdownRuntime) correct(c *runtimeapi.ContainerStatus) {
	if c.GetState() != runtimeapi.ContainerState_CONTAINER_EXITED {
		return
	}
	if began, stopping := r.stopBegan(); stopping && c.FinishedAt >= began.UnixNano() {
		c.State, c.FinishedAt, c.ExitCode, c.Reason = runtimeapi.ContainerState_CONTAINER_RUNNING, 0, 0, ""
	} else if slices.Contains(r.interrupted, c.Id) {
		denySuccess(c)
	}
}

// denySuccess corrects the status of a container that a stop cut short.
func denySuccess(c *runtimeapi.ContainerStatus) {
	if c.ExitCode == 0 {
		c.ExitCode, c.Reason, c.Message = interruptedExitCode, "NodeShutdown", "The container exited with 0, but only because its node was shut down."
	}
}

func (r shutdownRuntime) ContainerStatus(ctx context.Context, id string, verbose bool) (*runtimeapi.ContainerStatusResponse, error) {
	answer, err := r.RuntimeService.ContainerStatus(ctx, id, verbose)
	r.correct(answer.GetStatus())
	return answer, err
}

func (r shutdownRuntime) PodSandboxStatus(ctx context.Context, id string, verbose bool) (*runtimeapi.PodSandboxStatusResponse, error) {
	answer, err := r.RuntimeService.PodSandboxStatus(ctx, id, verbose)
	for _, c := range answer.GetContainersStatuses() {
		r.correct(c)
	}
	return answer, err
}

// hold keeps a call back once the node is stopping. An error would end up in
// the pod's status.
func (r shutdownRuntime) hold(ctx context.Context) error {
	if _, stopping := r.stopBegan(); !stopping {
		return nil
	}
	<-ctx.Done()
	return ctx.Err()
}

func (r shutdownRuntime) RunPodSandbox(ctx context.Context, config *runtimeapi.PodSandboxConfig, handler string) (string, error) {
	if err := r.hold(ctx); err != nil {
		return "", err
	}
	return r.RuntimeService.RunPodSandbox(ctx, config, handler)
}

func (r shutdownRuntime) StopPodSandbox(ctx context.Context, id string) error {
	if err := r.hold(ctx); err != nil {
		return err
	}
	return r.RuntimeService.StopPodSandbox(ctx, id)
}

func (r shutdownRuntime) CreateContainer(ctx context.Context, sandbox string, config *runtimeapi.ContainerConfig, pod *runtimeapi.PodSandboxConfig) (string, error) {
	if err := r.hold(ctx); err != nil {
		return "", err
	}
	return r.RuntimeService.CreateContainer(ctx, sandbox, config, pod)
}

func (r shutdownRuntime) StartContainer(ctx context.Context, id string) error {
	if err := r.hold(ctx); err != nil {
		return err
	}
	return r.RuntimeService.StartContainer(ctx, id)
}

func (r shutdownRuntime) StopContainer(ctx context.Context, id string, timeout int64) error {
	if err := r.hold(ctx); err != nil {
		return err
	}
	return r.RuntimeService.StopContainer(ctx, id, timeout)
}

func (r shutdownRuntime) RemoveContainer(ctx context.Context, id string) error {
	if err := r.hold(ctx); err != nil {
		return err
	}
	return r.RuntimeService.RemoveContainer(ctx, id)
}

// ExecSync is held so that a failing liveness probe does not run a hook twice.
func (r shutdownRuntime) ExecSync(ctx context.Context, id string, command []string, timeout time.Duration) (stdout, stderr []byte, err error) {
	if err := r.hold(ctx); err != nil {
		return nil, nil, err
	}
	return r.RuntimeService.ExecSync(ctx, id, command, timeout)
}
