package node

import (
	"context"
	"errors"
	"strconv"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kelp/internal/layout"
)

// maxGrace bounds a pod's grace period when the whole node stops.
const maxGrace = 10 * time.Second

// StopPods stops every container with its own stop signal, once the kubelet is
// gone, so that databases close their files.
func StopPods(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, maxGrace+5*time.Second)
	defer cancel()
	conn, err := grpc.NewClient("unix://"+layout.ContainerdSocket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	cri := runtimeapi.NewRuntimeServiceClient(conn)
	running, err := cri.ListContainers(ctx, &runtimeapi.ListContainersRequest{
		Filter: &runtimeapi.ContainerFilter{State: &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_RUNNING}},
	})
	if err != nil {
		return err
	}
	results := make(chan error)
	for _, container := range running.Containers {
		go func() {
			grace := int64(maxGrace / time.Second)
			if own, err := strconv.ParseInt(container.Annotations["io.kubernetes.pod.terminationGracePeriod"], 10, 64); err == nil {
				grace = min(grace, own)
			}
			_, err := cri.StopContainer(ctx, &runtimeapi.StopContainerRequest{ContainerId: container.Id, Timeout: grace})
			results <- err
		}()
	}
	for range running.Containers {
		err = errors.Join(err, <-results)
	}
	return err
}
