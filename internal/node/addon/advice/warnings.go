package advice

import (
	"fmt"
	"maps"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"kelp/internal/contract/config"
	"kelp/internal/contract/direct"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/sys/subpath"
)

type warning struct{ reason, message string }

type advisor struct {
	node *plan.Node
	// mountsElsewhere has the paths of each node's mounts.
	mountsElsewhere func() map[string][]string
}

// lacking are the paths that charts mount, and that mean nothing in a rootless node.
var lacking = []struct {
	paths []string
	cause string
}{
	{[]string{"/run/docker.sock", "/var/run/docker.sock"}, "the node runs no Docker; its runtime is containerd, at " + nodefs.ContainerdSocket},
	{[]string{"/dev/kmsg"}, "the kernel's log is the host's; turn off the part of the chart that reads it"},
	{[]string{"/lib/modules", "/usr/lib/modules", "/boot"}, "only the host's root can load a kernel module; ask the admin to load those that the pod needs"},
	{[]string{"/sys/fs/bpf", "/sys/kernel/debug", "/sys/kernel/tracing"}, "eBPF and kernel tracing need the host's root; turn off the part of the chart that uses them"},
	{[]string{"/run/log/journal", "/var/log/journal", "/run/systemd", "/var/run/dbus"}, "the node has no systemd; its components' logs are files in " + nodefs.Logs},
	{[]string{"/run/udev", "/etc/iscsi"}, "only the host's root may attach and open disks; use the StorageClass local"},
}

// offered are the devices that the node has if the user may open them.
var offered = []string{"/dev/net/tun", "/dev/fuse"}

// homes are where hosts keep their users' folders.
var homes = []string{"/home", "/Users", "/users", "/var/home", "/mnt/c"}

// hostSysctl finds a command that sets a value of the whole kernel.
var hostSysctl = regexp.MustCompile(`(?s)\bsysctl\b.*?\b((?:vm|fs)\.[a-z_.-]+)\b|> */proc/sys/((?:vm|fs)/[a-z_/-]+)`)

func (a advisor) warnings(pod *corev1.Pod) (all []warning) {
	if why := a.withoutDirectSockets(pod); why != "" {
		all = append(all, warning{"NoDirectSockets", "the pod's TCP takes the ordinary way, since " + why})
	}
	for _, volume := range pod.Spec.Volumes {
		if volume.HostPath != nil {
			if w := a.hostPath(path.Clean(volume.HostPath.Path)); w != (warning{}) {
				all = append(all, warning{w.reason, fmt.Sprintf("volume %q: %s", volume.Name, w.message)})
			}
		}
	}
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if c.SecurityContext == nil || c.SecurityContext.Privileged == nil || !*c.SecurityContext.Privileged {
			continue
		}
		if m := hostSysctl.FindStringSubmatch(strings.Join(slices.Concat(c.Command, c.Args), " ")); m != nil && !strings.HasPrefix(m[1]+m[2], "fs.mqueue") {
			name := strings.ReplaceAll(m[1]+m[2], "/", ".")
			now, _ := os.ReadFile("/proc/sys/" + strings.ReplaceAll(name, ".", "/"))
			all = append(all, warning{"HostSysctl", fmt.Sprintf("container %q: only the host's root can set %s, which is %q here; turn this step off in the chart, and if the value is too low, ask the admin to raise it",
				c.Name, name, strings.TrimSpace(string(now)))})
		}
	}
	return all
}

// withoutDirectSockets says why a pod that asks for direct sockets gets none.
func (a advisor) withoutDirectSockets(pod *corev1.Pod) string {
	switch value, asks := pod.Annotations[direct.Annotation]; {
	case !asks || value == "false":
	case value != "true":
		return fmt.Sprintf("%s is %.40q, and not \"true\"", direct.Annotation, value)
	case !a.node.Config.Network.DirectSockets:
		return fmt.Sprintf("the node %s has no direct sockets; set network.directSockets in its config, or see the notes of kelp status there", a.node.Name)
	case pod.Spec.HostNetwork:
		return "a hostNetwork pod cannot have direct sockets"
	case pod.Spec.RuntimeClassName != nil && *pod.Spec.RuntimeClassName == config.GVisorHandler:
		return "a gVisor pod has a network stack of its own"
	}
	return ""
}

func (a advisor) hostPath(wanted string) warning {
	holds := func(folder string) bool { return subpath.Within(wanted, folder) }
	if slices.ContainsFunc(a.node.Mounts(), func(m config.Mount) bool { return holds(m.Node) }) {
		return warning{}
	}
	elsewhere := a.mountsElsewhere()
	for _, node := range slices.Sorted(maps.Keys(elsewhere)) {
		if node != a.node.Name && slices.ContainsFunc(elsewhere[node], holds) {
			return warning{"NotMounted", fmt.Sprintf("%s is a folder of the host on the node %s, but not on %s, where what the pod writes stays inside the node; give that node the same --mount", wanted, node, a.node.Name)}
		}
	}
	if slices.ContainsFunc(homes, holds) || a.node.UserHome != "" && holds(a.node.UserHome) {
		return warning{"NotMounted", fmt.Sprintf("%s is the node's own folder, and not the host's; to give pods the host's, run kelp down and kelp up --mount %[1]s", wanted)}
	}
	for _, l := range lacking {
		if slices.ContainsFunc(l.paths, holds) {
			return warning{"NotOnRootlessNode", fmt.Sprintf("%s is not as on an ordinary node: %s", wanted, l.cause)}
		}
	}
	if info, err := os.Stat(wanted); !holds("/dev") || wanted == "/dev" || holds("/dev/shm") || holds("/dev/pts") || wanted == "/dev/net" || err == nil && !info.IsDir() {
		return warning{}
	} else if slices.Contains(offered, wanted) {
		return warning{"NotOnRootlessNode", fmt.Sprintf("the node has no %s, since its user may not open the host's; ask the admin for access, and restart the cluster", wanted)}
	}
	return warning{"NotOnRootlessNode", fmt.Sprintf("the node has no %s; if you can open the host's, run kelp down and kelp up --mount %[1]s", wanted)}
}
