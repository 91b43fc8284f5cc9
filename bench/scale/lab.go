package main

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"kelp/bench/harness"
	"kelp/bench/kube"
	"kelp/test/testhost"
)

const (
	image       = "localhost/toolbox:1"
	podsPerNode = 250
)

var everyPod = map[string]string{"app": "scale"}

// lab is the cluster, and what it has been filled with.
type lab struct {
	user *testhost.User
	api  *typedcorev1.CoreV1Client
	pods int
	// clients names a pod on each node.
	clients    map[string]string
	clusterIPs []string
}

func up(ctx context.Context, env harness.Env) (*lab, error) {
	user, err := env.AddUser("server", testhost.UserOptions{})
	if err != nil {
		return nil, err
	}
	config := fmt.Sprintf("apiVersion: kelp/v1\nnodes: %d\nkubelet: {config: {maxPods: %d}}\n", *nodes, podsPerNode)
	if err := user.WriteFile("kelp.yaml", config, 0o600); err != nil {
		return nil, err
	}
	api, err := kube.Up(ctx, user, "kelp up --config kelp.yaml", image)
	return &lab{user: user, api: api, clients: map[string]string{}}, err
}

// addPods returns once the new pods are Ready.
func (l *lab) addPods(ctx context.Context, count int) error {
	_, ready, err := kube.RunPods(ctx, l.api, count, func(i int) *corev1.Pod {
		number := strconv.Itoa(l.pods + i)
		return &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: "pod-" + number, Labels: map[string]string{"app": everyPod["app"], "number": number}},
			Spec: corev1.PodSpec{
				Containers:                    []corev1.Container{{Name: "main", Image: image, Command: []string{"httpd", "-f"}}},
				TerminationGracePeriodSeconds: new(int64(1)),
			},
		}
	})
	for _, pod := range ready {
		l.clients[pod.Spec.NodeName] = pod.Name
	}
	l.pods += count
	return err
}

// addServices returns once the last of the new Services answers.
func (l *lab) addServices(ctx context.Context, count int) error {
	first, added := len(l.clusterIPs), make([]string, count-1)
	name := func(i int) string { return fmt.Sprint("service-", first+i) }
	selector := func(i int) map[string]string { return map[string]string{"number": strconv.Itoa((first + i) % l.pods)} }
	if err := kube.Concurrently(len(added), func(i int) (err error) {
		added[i], err = l.createService(ctx, name(i), selector(i))
		return err
	}); err != nil {
		return err
	}
	l.clusterIPs = append(l.clusterIPs, added...)
	return l.addLastService(ctx, name(count-1), selector(count-1))
}

func (l *lab) createService(ctx context.Context, name string, selector map[string]string) (clusterIP string, _ error) {
	service, err := l.api.Services(metav1.NamespaceDefault).Create(ctx, &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       corev1.ServiceSpec{Selector: selector, Ports: []corev1.ServicePort{{Port: 80}}},
	}, metav1.CreateOptions{})
	return service.Spec.ClusterIP, err
}

// addLastService returns once a new Service answers on every node.
func (l *lab) addLastService(ctx context.Context, name string, selector map[string]string) error {
	ip, err := l.createService(ctx, name, selector)
	if err != nil {
		return err
	}
	l.clusterIPs = append(l.clusterIPs, ip)
	var waits errgroup.Group
	for _, pod := range l.clients {
		waits.Go(func() error { return l.inPod(ctx, pod, `until nc -w 1 "$1" 80 </dev/null; do sleep 0.1; done`, ip) })
	}
	return waits.Wait()
}

// checkAll keeps rules that were lost from passing for fast ones.
func (l *lab) checkAll(ctx context.Context) error {
	for _, pod := range l.clients {
		if err := l.inPod(ctx, pod, `for ip; do nc -w 5 "$ip" 80 </dev/null || { echo "$ip does not answer" >&2; exit 1; }; done`, l.clusterIPs...); err != nil {
			return fmt.Errorf("call every Service from %s: %w", pod, err)
		}
	}
	return nil
}

// inPod runs a script with the addresses as its arguments.
func (l *lab) inPod(ctx context.Context, pod, script string, addresses ...string) error {
	ctx, cancel := context.WithTimeout(ctx, kube.Patience)
	defer cancel()
	// A request's URL is too short for thousands of arguments.
	cmd := l.user.Command(ctx, "kelp", "kubectl", "exec", "--stdin", pod, "--", "sh", "-c", "set -- $(cat); "+script)
	var output strings.Builder
	cmd.Stdin, cmd.Stderr = strings.NewReader(strings.Join(addresses, " ")), &output
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%w: %.1000s", err, &output)
	}
	return nil
}
