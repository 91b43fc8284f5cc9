//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kelp/internal/contract/nodefs"
	"kelp/test/testhost"
)

// The test makes a kubelet's calls, and hangs up in the middle of one, as a kubelet
// that is killed does. A seed fixes the moments, but not what was done by then.
func TestAStartWhoseCallerDiesLeavesNothing(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{user: singleID.spec.user})
	containerd := s.component("containerd").PID
	// This keeps the socket's path short.
	node, err := os.Open(s.Host.ProcDir(containerd) + "/root")
	check(t, err)
	defer node.Close()
	root := fmt.Sprint("/proc/self/fd/", node.Fd())
	conn, err := grpc.NewClient("unix://"+root+nodefs.ContainerdSocket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(t, err)
	defer conn.Close()
	runtime := cri.NewRuntimeServiceClient(conn)

	// The worst moment is too short to hit by chance.
	for round := range 10 {
		ctx, hangUp := context.WithCancel(t.Context())
		earlier := tasksBegun(root)
		go func() {
			defer hangUp()
			_ = startThroughCRI(ctx, runtime, fmt.Sprint("aimed-", round))
		}()
		s.hangUpAsTheShimAnswers(ctx, hangUp, containerd, root, earlier)
	}

	const rounds, seed = 20, 1
	random := rand.New(rand.NewPCG(seed, 0))
	// The quickest whole start so far bounds the moments.
	window, cut := patience, 0
	for round := range rounds {
		ctx, hangUp := context.WithCancel(t.Context())
		time.AfterFunc(time.Duration(random.Float64()*float64(window)), hangUp)
		began := time.Now()
		if err := startThroughCRI(ctx, runtime, fmt.Sprint("round-", round)); err == nil {
			window = min(window, time.Since(began))
		} else if ctx.Err() != nil {
			cut++
		} else {
			t.Log(err)
		}
		hangUp()
	}
	if cut == 0 || window == patience {
		t.Fatalf("%d of %d starts were cut short, and the quickest whole one took %v", cut, rounds, window)
	}

	waitFor(t, func() error {
		// The next kubelet would remove what the runtime lists, within a minute.
		listed, err := runtime.ListPodSandbox(t.Context(), &cri.ListPodSandboxRequest{})
		check(t, err)
		for _, sandbox := range listed.Items {
			if _, err := runtime.RemovePodSandbox(t.Context(), &cri.RemovePodSandboxRequest{PodSandboxId: sandbox.Id}); err != nil {
				return err
			}
		}
		processes := slices.DeleteFunc(s.processes(), func(p testhost.Process) bool {
			command := strings.Join(p.Args, " ")
			return !strings.Contains(command, "kelp-shim") && !strings.Contains(command, "runc") && command != "/pause"
		})
		traces := s.run(`kelp shell -- sh -c 'grep /run/containerd/ /proc/mounts; cd /run/containerd
			find runc/k8s.io io.containerd.runtime.v2.task/k8s.io io.containerd.grpc.v1.cri/sandboxes -mindepth 1 -maxdepth 1'`)
		if len(processes) > 0 || traces != "" {
			return fmt.Errorf("the starts that were cut short have left %v\n%s", processes, traces)
		}
		return nil
	})
}

// tasksBegun lists a file of each task that a shim has begun to create.
func tasksBegun(root string) []string {
	files, _ := filepath.Glob(root + nodefs.ContainerdState + "/io.containerd.runtime.v2.task/k8s.io/*/create.log")
	return files
}

// hangUpAsTheShimAnswers suspends containerd while a shim creates a task, so that it
// learns of the task and of its caller's end at once. Its sleeps only improve the aim.
func (s terminal) hangUpAsTheShimAnswers(ctx context.Context, hangUp func(), containerd int, root string, earlier []string) {
	var begun []string
	for ; len(begun) == 0; time.Sleep(time.Millisecond) {
		if ctx.Err() != nil {
			return
		}
		begun = slices.DeleteFunc(tasksBegun(root), func(file string) bool { return slices.Contains(earlier, file) })
	}
	check(s.t, s.Host.Signal(containerd, syscall.SIGSTOP))
	defer func() { check(s.t, s.Host.Signal(containerd, syscall.SIGCONT)) }()
	for range 100 {
		_, err := os.Stat(filepath.Join(filepath.Dir(begun[0]), "init.pid"))
		if time.Sleep(50 * time.Millisecond); err == nil {
			break
		}
	}
	hangUp()
	time.Sleep(20 * time.Millisecond)
}

// startThroughCRI starts a pod with one container. It has the node's network, since
// one of its own needs a Pod in the API. The kubelet may stop it at any time.
func startThroughCRI(ctx context.Context, runtime cri.RuntimeServiceClient, name string) error {
	namespaces := &cri.NamespaceOption{Network: cri.NamespaceMode_NODE, Pid: cri.NamespaceMode_CONTAINER}
	pod := &cri.PodSandboxConfig{
		Metadata: &cri.PodSandboxMetadata{Name: name, Namespace: "default", Uid: name},
		Linux:    &cri.LinuxPodSandboxConfig{CgroupParent: "/", SecurityContext: &cri.LinuxSandboxSecurityContext{NamespaceOptions: namespaces}},
	}
	sandbox, err := runtime.RunPodSandbox(ctx, &cri.RunPodSandboxRequest{Config: pod})
	if err != nil {
		return err
	}
	container, err := runtime.CreateContainer(ctx, &cri.CreateContainerRequest{PodSandboxId: sandbox.PodSandboxId, SandboxConfig: pod, Config: &cri.ContainerConfig{
		Metadata: &cri.ContainerMetadata{Name: "main"},
		Image:    &cri.ImageSpec{Image: "kelp.internal/pause:1"},
		Linux:    &cri.LinuxContainerConfig{SecurityContext: &cri.LinuxContainerSecurityContext{NamespaceOptions: namespaces}},
	}})
	if err != nil {
		return err
	}
	_, err = runtime.StartContainer(ctx, &cri.StartContainerRequest{ContainerId: container.ContainerId})
	return err
}
