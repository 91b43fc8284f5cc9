package podusers

import (
	"context"
	"encoding/json"
	"fmt"

	containers "github.com/containerd/containerd/api/services/containers/v1"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/grpc"

	"kelp/internal/node/runtime/spec"
)

// containerStore writes a pod's whole ID map into its containers' specs. CRI
// carries only one line of a map, and a small block has more.
type containerStore struct{ containers.ContainersClient }

// ContainerStore returns upstream fitted for pods with user namespaces.
func ContainerStore(upstream containers.ContainersClient) containers.ContainersClient {
	return containerStore{upstream}
}

// Create records a container, unless its user is beyond the pod's IDs.
func (c containerStore) Create(ctx context.Context, r *containers.CreateContainerRequest, opts ...grpc.CallOption) (*containers.CreateContainerResponse, error) {
	if p, data := podIn(ctx), r.GetContainer().GetSpec(); p != nil && p.block.Size > 0 && data != nil {
		s := specs.Spec{Process: &specs.Process{}, Linux: &specs.Linux{}}
		err := json.Unmarshal(data.Value, &s)
		if err != nil {
			return nil, fmt.Errorf("read the container's spec: %w", err)
		}
		if user := s.Process.User; p.require(append([]uint32{user.UID, user.GID}, user.AdditionalGids...)) != nil {
			return nil, errLacksIDs
		} else if p.annotated {
			return c.ContainersClient.Create(ctx, r, opts...)
		}
		s.Linux.UIDMappings, s.Linux.GIDMappings = p.block.UIDs(), p.block.GIDs()
		if err := spec.CheckUser(&s, spec.IDs{}); err != nil {
			return nil, err
		}
		if data.Value, err = json.Marshal(s); err != nil {
			return nil, err
		}
	}
	return c.ContainersClient.Create(ctx, r, opts...)
}
