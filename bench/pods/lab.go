package main

import (
	"context"
	"fmt"
	"net"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"kelp/bench/harness"
	"kelp/bench/kube"
	"kelp/test/images"
	"kelp/test/registry"
	"kelp/test/testhost"
)

// bellPort is where a pod's program reports that it runs.
const bellPort = "7000"

var imageSet = []images.Image{images.Toolbox, largeImage()}

// largeImage is the toolbox with 5000 files of 100 kB.
func largeImage() images.Image {
	var bulk images.Layer
	content := strings.Repeat("0123456789", 10_000)
	for i := range 5000 {
		bulk.Files = append(bulk.Files, images.File{Path: fmt.Sprintf("/bulk/%d/%d", i/50, i), Content: content})
	}
	return images.Image{Name: "large:1", Config: images.Toolbox.Config, Layers: append([]images.Layer{bulk}, images.Toolbox.Layers...)}
}

// lab is a user with a cluster, and a second host with the registry and the bell.
type lab struct {
	registry *registry.Registry
	user     *testhost.User
	bell     *net.TCPListener
	pods     typedcorev1.PodInterface
}

func newLab(ctx context.Context, env harness.Env) (_ *lab, err error) {
	l := &lab{}
	if l.registry, err = registry.Start(ctx, env.Network); err != nil {
		return nil, err
	}
	for _, image := range imageSet {
		if err := l.registry.Push(ctx, image); err != nil {
			return nil, err
		}
	}
	bell, err := l.registry.Host.Listen("tcp", ":"+bellPort)
	if err != nil {
		return nil, err
	}
	l.bell = bell.(*net.TCPListener)
	l.user, err = env.AddUser("laptop", testhost.UserOptions{SubIDs: 64 * 65536})
	return l, err
}

// up starts the cluster, or starts it again.
func (l *lab) up(ctx context.Context, copyImages bool) error {
	config := fmt.Sprintf("apiVersion: kelp/v1\nimages: {registries: {%q: {plainHTTP: true}}}\nuserNamespaces: {disableIDMappedMounts: %v}\n", l.registry.Plain, copyImages)
	if err := l.user.WriteFile("kelp.yaml", config, 0o644); err != nil {
		return err
	}
	script := "kelp up --config kelp.yaml >&2; kelp kubeconfig"
	if l.pods != nil {
		script = "kelp down >&2; " + script
	}
	kubeconfig, err := l.user.Run(ctx, "sh", "-ec", script)
	if err != nil {
		return err
	}
	api, err := kube.Connect(l.user, kubeconfig)
	if err == nil {
		l.pods = api.Pods(metav1.NamespaceDefault)
	}
	return err
}

// copied reports whether containerd has had to copy an image for a pod's IDs.
func (l *lab) copied(ctx context.Context) (bool, error) {
	log, err := l.user.Run(ctx, "kelp", "logs", "containerd", "--tail", "1000000")
	return strings.Contains(log, "copied image"), err
}

// start creates a pod, and times it until its program rings the bell.
func (l *lab) start(ctx context.Context, k kind, image string) (time.Duration, error) {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{GenerateName: "timed-"}, Spec: corev1.PodSpec{
		HostUsers: new(!k.ownIDs), RestartPolicy: corev1.RestartPolicyNever,
		Containers: []corev1.Container{{
			Name: "main", Image: l.registry.Plain + "/" + image,
			Command: []string{"sh", "-c", "trap exit TERM; nc $0 $1 </dev/null & sleep 3600 & wait", l.registry.Host.IPv4.String(), bellPort},
		}},
	}}
	if k.gvisor {
		pod.Spec.RuntimeClassName = new("gvisor")
	}
	ctx, cancel := context.WithTimeout(ctx, kube.Patience)
	defer cancel()
	defer context.AfterFunc(ctx, func() { l.bell.Close() })()
	began := time.Now()
	if _, err := l.pods.Create(ctx, pod, metav1.CreateOptions{}); err != nil {
		return 0, err
	}
	conn, err := l.bell.Accept()
	if err != nil {
		return 0, fmt.Errorf("wait for a pod of %s with %s: %w", image, k.name, context.Cause(ctx))
	}
	return time.Since(began), conn.Close()
}
