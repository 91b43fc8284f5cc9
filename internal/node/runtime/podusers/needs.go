package podusers

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/containerd/containerd/v2/pkg/namespaces"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kelp/internal/node/runtime/podinfo"
)

// A small block must map the IDs that its pod uses, and a map is fixed when the
// sandbox is made. That is before the kubelet pulls the pod's images. So a block
// has the pod's own IDs, those of the images that are here, and the popular ones.
// If a container turns out to need more, the pod gets a new sandbox with them.

var errLacksIDs = errors.New("the pod's block lacks IDs")

// noteImages adds the IDs of those of the pod's images that the node has.
func (m *Manager) noteImages(ctx context.Context, images cri.ImageServiceServer, dir string) error {
	info, err := podinfo.Read(dir)
	if err != nil {
		return err
	}
	var ids []uint32
	for _, name := range info.Images {
		var image struct {
			ChainID   string
			ImageSpec struct{ Config struct{ User string } }
		}
		// Whatever fails here is tried again when the container is made.
		status, _ := images.ImageStatus(ctx, &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: name}, Verbose: true})
		if json.Unmarshal([]byte(status.GetInfo()["info"]), &image) != nil {
			continue
		}
		owners, _ := m.images.ownersOf(namespaces.WithNamespace(ctx, "k8s.io"), image.ChainID)
		ids = append(ids, owners...)
		for word := range strings.SplitSeq(image.ImageSpec.Config.User, ":") {
			if id, err := strconv.ParseUint(word, 10, 32); err == nil {
				ids = append(ids, uint32(id))
			}
		}
	}
	return podinfo.AddIDs(dir, ids)
}

// require fails if the pod's block lacks some of ids and could have had them.
// An ephemeral container makes do with the block, since it must not end the pod.
func (p *pod) require(ids []uint32) error {
	if p.ephemeral {
		return nil
	}
	if p.lacks = p.block.Lacks(ids); len(p.lacks) > 0 {
		return errLacksIDs
	}
	return nil
}

// remake ends the sandbox of a pod whose block lacks IDs, so that the kubelet
// makes another. It returns what to tell the pod.
func remake(ctx context.Context, runtime cri.RuntimeServiceServer, p *pod) error {
	cause := fmt.Sprintf("the container's user, image or volumes have the IDs %v, which the pod's user namespace was made without", slices.Compact(slices.Sorted(slices.Values(p.lacks))))
	made, err := runtime.ListContainers(ctx, &cri.ListContainersRequest{Filter: &cri.ContainerFilter{PodSandboxId: p.sandbox}})
	if err != nil {
		return err
	}
	if p.runsOnce && len(made.Containers) > 0 {
		return fmt.Errorf("%s, and with restartPolicy: Never it cannot start over. Create the pod again, which is enough for an image; "+
			"list a volume's IDs in its supplementalGroups", cause)
	}
	if err := podinfo.AddIDs(p.dir, p.lacks); err != nil {
		return err
	}
	if _, err := runtime.StopPodSandbox(ctx, &cri.StopPodSandboxRequest{PodSandboxId: p.sandbox}); err != nil {
		return err
	}
	return fmt.Errorf("%s; the pod now starts over with them", cause)
}
