package advice

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"kelp/internal/contract/config"
	"kelp/internal/contract/plan"
)

var sample = advisor{
	node: &plan.Node{Name: "one", UserHome: "/gpfs/ann", Config: config.Config{Mounts: []config.Mount{{Node: "/home/ann/site"}, {Node: "/lib/modules"}}}},
	mountsElsewhere: func() map[string][]string {
		return map[string][]string{"one": {"/stale"}, "two": {"/results", "/home/ann/site"}}
	},
}

func expect(t *testing.T, spec corev1.PodSpec, about any, want string) {
	t.Helper()
	got := sample.warnings(&corev1.Pod{Spec: spec})
	if (len(got) == 0) != (want == "") || !strings.Contains(fmt.Sprint(got), want) {
		t.Errorf("%v: got %v, want %q", about, got, want)
	}
}

func TestHostPaths(t *testing.T) {
	for path, want := range map[string]string{
		"/home/ann/site/a/": "", "/lib/modules": "", "/stale": "", "/results2": "", "/": "", "/var/log": "", "/dev": "", "/dev/null": "", "/dev/shm/x": "",
		"/home/ann/other":      "--mount /home/ann/other",
		"/gpfs/ann/data":       "--mount /gpfs/ann/data",
		"/results/run-1":       "on the node two, but not on one",
		"/var/run/docker.sock": "containerd.sock",
		"/sys/fs/bpf":          "eBPF",
		"/dev/no-such-device":  "--mount /dev/no-such-device",
	} {
		volume := corev1.Volume{VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: path}}}
		expect(t, corev1.PodSpec{Volumes: []corev1.Volume{volume}}, path, want)
	}
}

func TestSysctlsOfTheWholeKernel(t *testing.T) {
	for command, want := range map[string]string{
		"sysctl -w vm.max_map_count=262144":                 "set vm.max_map_count,",
		"NOW=`sysctl -n fs.file-max`;\nsysctl -w $NAME=1":   "set fs.file-max,",
		"echo 8192 > /proc/sys/fs/inotify/max_user_watches": "set fs.inotify.max_user_watches,",
		"sysctl -w net.core.somaxconn=1024":                 "",
		"sysctl -w fs.mqueue.msg_max=100":                   "",
		"cat /proc/sys/vm/max_map_count":                    "",
	} {
		c := corev1.Container{Command: []string{"sh", "-c"}, Args: []string{command}, SecurityContext: &corev1.SecurityContext{Privileged: new(true)}}
		expect(t, corev1.PodSpec{InitContainers: []corev1.Container{c}}, command, want)
	}
}
