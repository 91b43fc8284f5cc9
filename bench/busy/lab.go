package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"kelp/bench/harness"
	"kelp/bench/kube"
	"kelp/test/testhost"
)

const image = "localhost/toolbox:1"

// loop spins while the file /switch/on is there. It looks for that seldom, since a
// system call is a chance for another thread to run.
const loop = `while :; do
	while [ -e /switch/on ]; do i=0; while [ $i -lt 20000 ]; do i=$((i+1)); done; done
	sleep 1
done`

// lab is a user with a cluster that has been ready since before up.
type lab struct {
	user *testhost.User
	api  *typedcorev1.CoreV1Client
	up   time.Time
}

func newLab(ctx context.Context, env harness.Env) (*lab, error) {
	user, err := env.AddUser("laptop", testhost.UserOptions{})
	if err != nil {
		return nil, err
	}
	api, err := kube.Up(ctx, user, "mkdir switch; kelp up --mount ~/switch:/mnt/switch", image)
	return &lab{user, api, time.Now()}, err
}

// start runs the pods of a load, with their loops switched off.
func (l *lab) start(ctx context.Context, load load, loops int) error {
	pods := 1
	if load.podEach {
		pods, loops = loops, 1
	}
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{GenerateName: "busy-"}, Spec: corev1.PodSpec{
		TerminationGracePeriodSeconds: new(int64(1)),
		Volumes:                       []corev1.Volume{{Name: "switch", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/mnt/switch"}}}},
		Containers: []corev1.Container{{
			Name: "main", Image: image, VolumeMounts: []corev1.VolumeMount{{Name: "switch", MountPath: "/switch", ReadOnly: true}},
			Command: []string{"sh", "-c", strings.Repeat(load.prefix+` sh -c "$0" & `, loops) + "wait", loop},
		}},
	}}
	if load.gvisor {
		pod.Spec.RuntimeClassName = new("gvisor")
	}
	for range pods {
		if _, err := l.api.Pods(metav1.NamespaceDefault).Create(ctx, pod, metav1.CreateOptions{}); err != nil {
			return err
		}
	}
	_, err := l.user.Run(ctx, "kelp", "kubectl", "wait", "--for=condition=Ready", "pod", "--all", fmt.Sprint("--timeout=", kube.Patience))
	return err
}

func (l *lab) whileBusy(ctx context.Context, f func() error) error {
	if _, err := l.user.Run(ctx, "touch", "switch/on"); err != nil {
		return err
	}
	err := f()
	_, off := l.user.Run(ctx, "rm", "switch/on")
	return errors.Join(err, off)
}

func (l *lab) clear(ctx context.Context) error {
	return kube.Clear(ctx, l.api.Pods(metav1.NamespaceDefault))
}
