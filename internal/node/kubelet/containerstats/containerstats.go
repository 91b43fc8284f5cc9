// Package containerstats describes the node's containers as cAdvisor would, from what
// containerd says of them. It asks only when it is asked, and keeps no connection.
package containerstats

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/containerd/cgroups/v3/cgroup2/stats"
	tasks "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/google/cadvisor/lib/model"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kelp/internal/contract/plan"
	"kelp/internal/sys/cgroup"
)

// oomShownFor is how long a container that was killed for its memory stays in the list.
// cAdvisor drops it at once, so that a scrape hardly ever sees the kill.
const oomShownFor = 5 * time.Minute

// Reader reads one node's containers. It serves one call at a time.
type Reader struct {
	Node *plan.Node
	// Disk is the file system of the containers' writable layers.
	Disk func(context.Context) (model.FsInfo, error)

	// sandboxes are those of the last reading, by ID. They are costly to look up.
	sandboxes map[string]*sandbox
}

type sandbox struct {
	PID   int    `json:"pid"`
	Image string `json:"image"`

	ownNetwork bool
	// pod is the path of the pod's cgroup, or the one that it would have.
	pod string
}

// Read returns an entry for each running container, each pod's sandbox and each pod's
// cgroup, by cAdvisor's name for it. It leaves out those that end meanwhile.
func (r *Reader) Read(ctx context.Context, containerd *grpc.ClientConn) (map[string]*model.ContainerInfo, error) {
	runtime := cri.NewRuntimeServiceClient(containerd)
	infos, err := r.readPods(ctx, runtime)
	if err != nil {
		return nil, fmt.Errorf("list the pods: %w", err)
	}
	list, err := runtime.ListContainers(ctx, &cri.ListContainersRequest{})
	if err != nil {
		return nil, fmt.Errorf("list the containers: %w", err)
	}
	samples, err := r.readSamples(ctx, containerd)
	if err != nil {
		return nil, fmt.Errorf("read the containers' figures: %w", err)
	}
	for _, c := range list.Containers {
		answer, err := runtime.ContainerStatus(ctx, &cri.ContainerStatusRequest{ContainerId: c.Id})
		if err != nil {
			continue
		}
		status, sample, box := answer.Status, samples[c.Id], r.sandboxes[c.PodSandboxId]
		switch {
		case box == nil:
			continue
		case status.Reason == "OOMKilled" && time.Since(time.Unix(0, status.FinishedAt)) < oomShownFor:
			sample = &model.ContainerStats{Timestamp: time.Now(), OOMEvents: 1}
		case status.State != cri.ContainerState_CONTAINER_RUNNING || sample == nil:
			continue
		case r.Node.Controls(cgroup.CPU) && sample.Cpu != nil:
			sample.Cpu.CFS = throttling(box.pod, c.Id)
		}
		spec := specOf(status, sample)
		// The status has the first of all the names that the image has on this node.
		spec.Image = cmp.Or(c.GetImage().GetUserSpecifiedImage(), spec.Image)
		info := entry(box.pod, c.Id, spec, sample)
		infos[info.Name] = info
		// A cgroup has a weight, from which the shares cannot be worked out again.
		if pod := infos[box.pod]; pod != nil && info.Spec.HasCpu {
			pod.Spec.Cpu.Limit += info.Spec.Cpu.Limit
		}
	}
	return infos, ctx.Err()
}

func entry(pod, id string, spec model.ContainerSpec, sample *model.ContainerStats) *model.ContainerInfo {
	return &model.ContainerInfo{
		ContainerReference: model.ContainerReference{Id: id, Name: path.Join(pod, id), Aliases: []string{id}},
		Spec:               spec, Stats: []*model.ContainerStats{sample},
	}
}

// readPods returns the entries of the sandboxes, which have the pods' traffic, and of the pods' cgroups.
func (r *Reader) readPods(ctx context.Context, runtime cri.RuntimeServiceClient) (map[string]*model.ContainerInfo, error) {
	list, err := runtime.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{})
	if err != nil {
		return nil, err
	}
	infos, known := map[string]*model.ContainerInfo{}, r.sandboxes
	r.sandboxes = map[string]*sandbox{}
	for _, s := range list.Items {
		box, ready := known[s.Id], s.State == cri.PodSandboxState_SANDBOX_READY
		// One that was still starting had no process.
		if box == nil || ready && box.PID == 0 {
			if box, err = r.lookUp(ctx, runtime, s); err != nil {
				continue
			}
		}
		r.sandboxes[s.Id] = box
		if !ready {
			continue
		}
		// The sandbox's other labels are the pod's, and could pass for a container's name.
		spec := model.ContainerSpec{CreationTime: time.Unix(0, s.CreatedAt), Labels: map[string]string{
			"io.kubernetes.pod.name": s.Metadata.Name, "io.kubernetes.pod.namespace": s.Metadata.Namespace,
		}}
		if len(r.Node.Cgroups) > 0 {
			if info, err := Cgroup(box.pod); err == nil {
				info.Spec.CreationTime, info.Spec.Labels = spec.CreationTime, spec.Labels
				infos[info.Name] = info
			}
		}
		sample := &model.ContainerStats{Timestamp: time.Now()}
		if box.ownNetwork {
			sample.Network = traffic(box.PID)
		}
		spec.Image = box.Image
		info := entry(box.pod, s.Id, spec, sample)
		infos[info.Name] = info
	}
	return infos, nil
}

func (r *Reader) lookUp(ctx context.Context, runtime cri.RuntimeServiceClient, s *cri.PodSandbox) (*sandbox, error) {
	answer, err := runtime.PodSandboxStatus(ctx, &cri.PodSandboxStatusRequest{PodSandboxId: s.Id, Verbose: true})
	if err != nil {
		return nil, err
	}
	var info struct {
		sandbox
		Config *cri.PodSandboxConfig `json:"config"`
	}
	if err := json.Unmarshal([]byte(answer.Info["info"]), &info); err != nil {
		return nil, err
	}
	box := info.sandbox
	box.ownNetwork = answer.Status.GetLinux().GetNamespaces().GetOptions().GetNetwork() != cri.NamespaceMode_NODE
	box.pod = info.Config.GetLinux().GetCgroupParent()
	if !strings.Contains(box.pod, s.Metadata.Uid) {
		box.pod = "/kubepods/pod" + s.Metadata.Uid
	}
	return &box, nil
}

// readSamples returns what the running containers use, by ID.
func (r *Reader) readSamples(ctx context.Context, containerd *grpc.ClientConn) (map[string]*model.ContainerStats, error) {
	disk, err := r.Disk(ctx)
	if err != nil {
		return nil, err
	}
	list, err := cri.NewRuntimeServiceClient(containerd).ListContainerStats(ctx, &cri.ListContainerStatsRequest{})
	if err != nil {
		return nil, err
	}
	samples := map[string]*model.ContainerStats{}
	for _, s := range list.Stats {
		if s.Cpu != nil && s.Memory != nil {
			samples[s.Attributes.Id] = sampleOf(s, r.Node.Snapshotter, disk)
		}
	}
	if len(samples) == 0 {
		return samples, nil
	}
	var filters []string
	for _, id := range slices.Sorted(maps.Keys(samples)) {
		filters = append(filters, "id=="+id)
	}
	details, err := tasks.NewTasksClient(containerd).Metrics(namespaces.WithNamespace(ctx, "k8s.io"), &tasks.MetricsRequest{Filters: filters})
	if err != nil {
		return nil, err
	}
	for _, m := range details.Metrics {
		if detail := new(stats.Metrics); m.Data.UnmarshalTo(detail) == nil {
			addDetail(samples[m.ID], detail)
		}
	}
	return samples, nil
}
