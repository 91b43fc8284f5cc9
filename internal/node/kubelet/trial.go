package kubelet

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/kubernetes/pkg/kubelet/eviction"
	evictionapi "k8s.io/kubernetes/pkg/kubelet/eviction/api"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/runtime/pidlimit"
)

// triedFile exists once the trials have passed in this life of the node.
const triedFile = nodefs.Run + "/tried"

// StartTrials begins to try what a Node's conditions would not show, or only
// later. The function that it returns says why no pod could run; call that before
// the kubelet starts. A process that is restarted has pods to look after, and
// tries nothing.
func StartTrials(ctx context.Context, n *plan.Node) (result func() error) {
	if _, err := os.Stat(triedFile); !errors.Is(err, fs.ErrNotExist) {
		return func() error { return err }
	}
	// The kubelet's settings are not read yet, and a container needs some limit.
	if err := pidlimit.Store(n, pidlimit.Default(n)); err != nil {
		return func() error { return err }
	}
	// This takes no time of its own while the control plane starts.
	sandbox := make(chan error, 1)
	go func() { sandbox <- trySandbox(ctx) }()
	return func() error {
		sandboxErr := <-sandbox
		if err := checkRoom(n); err != nil {
			return err
		} else if sandboxErr != nil {
			return fmt.Errorf("the runtime cannot start a pod: %s", status.Convert(sandboxErr).Message())
		}
		return os.WriteFile(triedFile, nil, 0o600)
	}
}

// trySandbox starts and removes a pod with no containers. It is on the node's
// network, since a pod's own needs the API.
func trySandbox(ctx context.Context) error {
	conn, err := grpc.NewClient("unix://"+nodefs.ContainerdSocket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	cri := runtimeapi.NewRuntimeServiceClient(conn)
	config := &runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Name: "kelp-trial", Namespace: metav1.NamespaceSystem, Uid: string(uuid.NewUUID())},
		Linux: &runtimeapi.LinuxPodSandboxConfig{CgroupParent: "/", SecurityContext: &runtimeapi.LinuxSandboxSecurityContext{
			NamespaceOptions: &runtimeapi.NamespaceOption{Network: runtimeapi.NamespaceMode_NODE, Pid: runtimeapi.NamespaceMode_CONTAINER},
		}},
	}
	for {
		sandbox, err := cri.RunPodSandbox(ctx, &runtimeapi.RunPodSandboxRequest{Config: config}, grpc.WaitForReady(true))
		if err == nil {
			// This stops it too. If it fails, the kubelet removes what is left.
			_, _ = cri.RemovePodSandbox(ctx, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: sandbox.PodSandboxId})
		}
		// A first failure may come of a process that was killed, and not of the host.
		if config.Metadata.Attempt++; err == nil || config.Metadata.Attempt == 3 {
			return err
		}
	}
}

// checkRoom fails if the kubelet would evict every pod for want of disk space.
func checkRoom(n *plan.Node) error {
	s, err := Settings(n)
	if err != nil {
		return err
	}
	thresholds, err := eviction.ParseThresholdConfig(nil, s.EvictionHard, nil, nil, nil)
	if err != nil {
		return fmt.Errorf("kubelet.config.evictionHard: %w", err)
	}
	disk, err := new(machine).GetDirFsInfo(nodefs.Var)
	if err != nil {
		return err
	}
	for _, t := range thresholds {
		free, all, unit, shift := disk.Available, disk.Capacity, "MiB", 20
		switch t.Signal {
		case evictionapi.SignalNodeFsAvailable, evictionapi.SignalImageFsAvailable:
		case evictionapi.SignalNodeFsInodesFree, evictionapi.SignalImageFsInodesFree:
			free, all, unit, shift = orZero(disk.InodesFree), orZero(disk.Inodes), "inodes", 0
		default:
			continue
		}
		if needed := evictionapi.GetThresholdQuantity(t.Value, resource.NewQuantity(int64(all), resource.BinarySI)).Value(); all > 0 && int64(free) < needed {
			return fmt.Errorf("the disk is too full for pods: it has %d %s free, and the kubelet evicts them below %d; free some space, or lower %s in kubelet.config.evictionHard",
				free>>shift, unit, needed>>shift, t.Signal)
		}
	}
	return nil
}
