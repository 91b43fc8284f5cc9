package kubelet

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubecontainer "k8s.io/kubernetes/pkg/kubelet/container"
	"k8s.io/kubernetes/pkg/kubelet/lifecycle"
	httpprobe "k8s.io/kubernetes/pkg/probe/http"
)

// runPreStop runs a container's preStop hook, if it has one, with upstream's
// runner. The kubelet keeps the hook in the container's annotations.
func (s *stopper) runPreStop(grace context.Context, c *runtimeapi.Container) error {
	encoded, ok := c.Annotations["io.kubernetes.container.preStopHandler"]
	if !ok || grace.Err() != nil {
		return nil
	}
	var hook corev1.LifecycleHandler
	spec := corev1.Container{Name: c.GetMetadata().GetName()}
	ports := cmp.Or(c.Annotations["io.kubernetes.container.ports"], "[]")
	if err := errors.Join(json.Unmarshal([]byte(encoded), &hook), json.Unmarshal([]byte(ports), &spec.Ports)); err != nil {
		return err
	}
	target := hookTarget{s, c.PodSandboxId}
	// As in the kubelet, since no authority vouches for a pod's address.
	client := &http.Client{
		Transport:     &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, DisableKeepAlives: true},
		CheckRedirect: httpprobe.RedirectChecker(false),
	}
	// The runner's HTTP request does not end with its context.
	result := make(chan error, 1)
	go func() {
		_, err := lifecycle.NewHandlerRunner(client, target, target, nil).Run(grace, kubecontainer.ContainerID{ID: c.Id}, &corev1.Pod{}, &spec, &hook)
		result <- err
	}()
	select {
	case err := <-result:
		if err == nil || grace.Err() == nil {
			return err
		}
	case <-grace.Done():
	}
	return errors.New("it did not end within the pod's grace period")
}

// hookTarget is what upstream's runner needs of a pod.
type hookTarget struct {
	*stopper
	sandbox string
}

// RunInContainer drops the hook's output, which may hold secrets.
func (t hookTarget) RunInContainer(ctx context.Context, id kubecontainer.ContainerID, command []string, _ time.Duration) ([]byte, error) {
	result, err := t.runtime.ExecSync(ctx, &runtimeapi.ExecSyncRequest{ContainerId: id.ID, Cmd: command})
	if err == nil && result.ExitCode != 0 {
		err = fmt.Errorf("exit code %d", result.ExitCode)
	}
	return nil, err
}

func (hookTarget) GetPod(context.Context, types.UID) (*kubecontainer.Pod, error) {
	return &kubecontainer.Pod{}, nil
}

func (t hookTarget) GetPodStatus(ctx context.Context, _ *kubecontainer.Pod) (*kubecontainer.PodStatus, error) {
	sandbox, err := t.runtime.PodSandboxStatus(ctx, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: t.sandbox})
	// A pod with hostNetwork has no address of its own.
	return &kubecontainer.PodStatus{IPs: []string{cmp.Or(sandbox.GetStatus().GetNetwork().GetIp(), t.nodeIP)}}, err
}
