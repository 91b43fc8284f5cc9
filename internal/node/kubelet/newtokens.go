package kubelet

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"
	podutil "k8s.io/kubernetes/pkg/api/v1/pod"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/component/client"
)

// How long RestartTokenUsers waits for the kubelet to write the tokens, and for the pods to be ready again.
const (
	tokenTime    = time.Minute
	comebackTime = 2 * time.Minute
)

// RestartTokenUsers restarts the containers that may have read a service account's
// token or the cluster's authority, since many programs read those only once. The
// kubelet must have started after since. A container that runs to completion is left
// alone: a stop would fail its pod, or pass for its success.
func RestartTokenUsers(ctx context.Context, n *plan.Node, since time.Time) (notes []string, _ error) {
	api, err := client.New(nodefs.Kubelet)
	if err != nil {
		return nil, err
	}
	conn, err := dialRuntime()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	s := &stopper{runtime: runtimeapi.NewRuntimeServiceClient(conn), nodeIP: n.IP().String(), output: io.Discard}
	onNode := metav1.ListOptions{FieldSelector: "spec.nodeName=" + n.Name}
	list, err := api.CoreV1().Pods("").List(ctx, onNode)
	if err != nil {
		return nil, err
	}
	users := slices.DeleteFunc(list.Items, func(pod corev1.Pod) bool {
		return podutil.IsPodTerminal(&pod) || pod.DeletionTimestamp != nil || !usesKeys(ctx, api, &pod)
	})
	note := func(format string, pods []string) {
		if slices.Sort(pods); len(pods) > 0 {
			notes = append(notes, fmt.Sprintf(format, n.Name, fmt.Sprintf("%.1000s", strings.Join(slices.Compact(pods), ", "))))
		}
	}
	note("on %s, the kubelet has not yet renewed the tokens of these pods: %s", awaitNone(ctx, tokenTime, func() (stale []string) {
		for _, pod := range users {
			if hasOldToken(&pod, since) {
				stale = append(stale, podName(&pod))
			}
		}
		return stale
	}))

	running, err := s.runningPods()
	if err != nil {
		return nil, err
	}
	var left []string
	var stopping sync.WaitGroup
	// These have the IDs of the stopped containers and the names of their pods, and are true where the pod was ready.
	stopped, away := map[string]bool{}, map[string]bool{}
	for _, target := range running {
		i := slices.IndexFunc(users, func(pod corev1.Pod) bool { return podName(&pod) == target.Name })
		if i < 0 {
			continue
		}
		for turn, containers := range target.turns {
			target.turns[turn] = slices.DeleteFunc(containers, func(c *runtimeapi.Container) bool {
				if !alwaysRestarts(&users[i], c.Labels[kubelettypes.KubernetesContainerNameLabel]) {
					left = append(left, target.Name)
					return true
				}
				stopped[c.Id] = podutil.IsPodReady(&users[i])
				away[target.Name] = stopped[c.Id]
				return false
			})
		}
		stopping.Go(func() { s.stopPod(context.WithoutCancel(ctx), target) })
	}
	stopping.Wait()
	note("on %s, these pods run to completion and were not restarted, so they must read their token file again: %s", left)

	// The next node must not take down the other replicas before these are back.
	note("on %s, these pods are not ready again yet: %s", awaitNone(ctx, comebackTime, func() (unready []string) {
		list, err := api.CoreV1().Pods("").List(ctx, onNode)
		if err != nil {
			return []string{err.Error()}
		}
		for _, pod := range list.Items {
			isOld := slices.ContainsFunc(slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses), func(c corev1.ContainerStatus) bool {
				_, id, _ := strings.Cut(c.ContainerID, "://")
				return stopped[id]
			})
			if isOld || away[podName(&pod)] && !podutil.IsPodReady(&pod) && !podutil.IsPodTerminal(&pod) {
				unready = append(unready, podName(&pod))
			}
		}
		return unready
	}))
	for _, failure := range s.notes {
		notes = append(notes, fmt.Sprintf("%.300s", failure))
	}
	return notes, context.Cause(ctx)
}

func podName(pod *corev1.Pod) string { return pod.Namespace + "/" + pod.Name }

// awaitNone repeats list until it is empty, or limit has passed. It returns the last list.
func awaitNone(ctx context.Context, limit time.Duration, list func() []string) (last []string) {
	_ = wait.PollUntilContextTimeout(ctx, 500*time.Millisecond, limit, true, func(context.Context) (bool, error) {
		last = list()
		return len(last) == 0, nil
	})
	return last
}

// usesKeys reports whether the pod has a token, or the cluster's authority.
func usesKeys(ctx context.Context, api kubernetes.Interface, pod *corev1.Pod) bool {
	return len(tokenFiles(pod)) > 0 ||
		!podutil.VisitPodConfigmapNames(pod, func(name string) bool { return name != "kube-root-ca.crt" }) ||
		!podutil.VisitPodSecretNames(pod, func(name string) bool {
			secret, err := api.CoreV1().Secrets(pod.Namespace).Get(ctx, name, metav1.GetOptions{})
			return apierrors.IsNotFound(err) || err == nil && secret.Type != corev1.SecretTypeServiceAccountToken
		})
}

func tokenFiles(pod *corev1.Pod) (paths []string) {
	for _, volume := range pod.Spec.Volumes {
		if volume.Projected == nil {
			continue
		}
		for _, source := range volume.Projected.Sources {
			if token := source.ServiceAccountToken; token != nil {
				paths = append(paths, filepath.Join(nodefs.KubeletRoot, "pods", string(pod.UID), "volumes", "kubernetes.io~projected", volume.Name, token.Path))
			}
		}
	}
	return paths
}

func hasOldToken(pod *corev1.Pod, since time.Time) bool {
	return slices.ContainsFunc(tokenFiles(pod), func(path string) bool {
		info, err := os.Stat(path)
		return err == nil && info.ModTime().Before(since)
	})
}

// alwaysRestarts reports whether the kubelet starts the named container again, however it ends.
func alwaysRestarts(pod *corev1.Pod, name string) bool {
	named := func(c corev1.Container) bool { return c.Name == name }
	if i := slices.IndexFunc(pod.Spec.InitContainers, named); i >= 0 {
		return podutil.IsRestartableInitContainer(&pod.Spec.InitContainers[i]) && len(pod.Spec.InitContainers[i].RestartPolicyRules) == 0
	}
	i := slices.IndexFunc(pod.Spec.Containers, named)
	if i < 0 {
		return false
	} else if own := pod.Spec.Containers[i].RestartPolicy; own != nil {
		return *own == corev1.ContainerRestartPolicyAlways
	}
	return pod.Spec.RestartPolicy == corev1.RestartPolicyAlways
}
