// Command idle measures the CPU time that a node without cgroups spends on each idle
// container, with limits and without. docs/benchmarks.md has the method.
package main

import (
	"context"
	"flag"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"kelp/bench/gauge"
	"kelp/bench/harness"
	"kelp/bench/kube"
	"kelp/test/testhost"
)

// A kind is one sort of idle container.
type kind struct {
	name            string
	limited, gvisor bool
	// wakes starts a program each second, so the monitor must read the container each time.
	wakes bool
}

var kinds = []kind{
	{name: "asleep, no limits"},
	{name: "asleep, with limits", limited: true},
	{name: "waking each second, with limits", limited: true, wakes: true},
	{name: "gVisor, asleep, with limits", limited: true, gvisor: true},
}

const (
	image = "localhost/toolbox:1"
	// settle lets the work of starting the pods end.
	settle = 30 * time.Second
)

var (
	count  = flag.Int("containers", 100, "how many idle containers, each in a pod of its own")
	window = flag.Duration("window", time.Minute, "for how long to measure each kind")
	only   = harness.PatternFlag("kinds", "measure only the kinds whose names match this `pattern`")
)

func main() { harness.Main(run) }

func run(ctx context.Context, env harness.Env) error {
	user, pods, err := up(ctx, env)
	if err != nil {
		return err
	}
	empty, err := measure(ctx, user)
	if err != nil {
		return err
	}
	fmt.Printf("Percent of a core for each of %d containers, over %v, beyond what the empty node uses.\n\n", *count, *window)
	fmt.Print("| | containerd and the shims | to the first row | kubelet |\n|---|--:|--:|--:|\n")
	var first float64
	for _, k := range kinds {
		if !only.MatchString(k.name) {
			continue
		}
		if err := start(ctx, pods, k); err != nil {
			return fmt.Errorf("start the pods that are %s: %w", k.name, err)
		}
		full, err := measure(ctx, user)
		if err != nil {
			return err
		}
		runtime, kubelet := 100*(full.runtime-empty.runtime)/float64(*count), 100*(full.kubelet-empty.kubelet)/float64(*count)
		if first == 0 {
			first = runtime
		}
		fmt.Printf("| %s | %.3f | %.2f | %.3f |\n", k.name, runtime, runtime/first, kubelet)
		if err := kube.Clear(ctx, pods); err != nil {
			return err
		}
	}
	return nil
}

func up(ctx context.Context, env harness.Env) (*testhost.User, typedcorev1.PodInterface, error) {
	user, err := env.AddUser("laptop", testhost.UserOptions{})
	if err != nil {
		return nil, nil, err
	}
	api, err := kube.Up(ctx, user, "kelp up", image)
	if err != nil {
		return nil, nil, err
	}
	return user, api.Pods(metav1.NamespaceDefault), nil
}

// start runs the pods, and waits until all are running.
func start(ctx context.Context, pods typedcorev1.PodInterface, k kind) error {
	c := corev1.Container{Name: "main", Image: image}
	if k.wakes {
		c.Command = []string{"sh", "-c", "trap exit TERM; while sleep 1; do :; done"}
	}
	if k.limited {
		c.Resources = corev1.ResourceRequirements{
			Requests: corev1.ResourceList{"cpu": resource.MustParse("1m"), "memory": resource.MustParse("1Mi")},
			Limits:   corev1.ResourceList{"cpu": resource.MustParse("500m"), "memory": resource.MustParse("64Mi")},
		}
	}
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{GenerateName: "idle-"}, Spec: corev1.PodSpec{Containers: []corev1.Container{c}}}
	if k.gvisor {
		pod.Spec.RuntimeClassName = new("gvisor")
	}
	for range *count {
		if _, err := pods.Create(ctx, pod, metav1.CreateOptions{}); err != nil {
			return err
		}
	}
	return wait.PollUntilContextTimeout(ctx, time.Second, 2*kube.Patience, true, func(ctx context.Context) (bool, error) {
		running, err := pods.List(ctx, metav1.ListOptions{FieldSelector: "status.phase=Running"})
		return err == nil && len(running.Items) == *count, err
	})
}

// cores are the cores' worth of CPU time that two parts of the node use.
type cores struct{ runtime, kubelet float64 }

func measure(ctx context.Context, user *testhost.User) (cores, error) {
	if err := harness.Sleep(ctx, settle); err != nil {
		return cores{}, err
	}
	runtime, err := gauge.Of(user, "kelp-kube containerd", "kelp-shim")
	if err != nil {
		return cores{}, err
	}
	kubelet, err := gauge.Of(user, "kubelet node")
	if err != nil {
		return cores{}, err
	}
	runtimeBefore, kubeletBefore, began := runtime.CPUTime(), kubelet.CPUTime(), time.Now()
	err = harness.Sleep(ctx, *window)
	seconds := time.Since(began).Seconds()
	return cores{(runtime.CPUTime() - runtimeBefore).Seconds() / seconds, (kubelet.CPUTime() - kubeletBefore).Seconds() / seconds}, err
}
