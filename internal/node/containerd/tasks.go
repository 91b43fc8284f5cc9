package containerd

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"

	"github.com/containerd/cgroups/v3/cgroup2/stats"
	eventtypes "github.com/containerd/containerd/api/events"
	tasks "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/core/events"
	"github.com/containerd/containerd/v2/core/metadata"
	"github.com/containerd/containerd/v2/core/runtime"
	v2 "github.com/containerd/containerd/v2/core/runtime/v2"
	"github.com/containerd/containerd/v2/pkg/filters"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/containerd/v2/plugins/services"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/log"
	"github.com/containerd/plugin"
	"github.com/containerd/typeurl/v2"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/containerd/task"
	"kelp/internal/node/runtime/gvisor"
	"kelp/internal/node/runtime/intercept"
	"kelp/internal/node/runtime/limits"
	"kelp/internal/node/runtime/monitor"
	"kelp/internal/node/runtime/priority"
	"kelp/internal/sys/cgroup"
	"kelp/internal/sys/health"
	"kelp/internal/sys/ready"
)

// runTasks has package task run the pods' containers, and puts the node's monitor
// between them and CRI, which assumes cgroups.
func runTasks(ctx context.Context, n *plan.Node, supervisor *ready.Pipe) error {
	v1Err := limits.MountHierarchies()
	node, err := limits.ThisNode()
	if err != nil {
		return err
	}
	wrap(uri(plugins.RuntimePluginV2, "task"), func(ic *plugin.InitContext, upstream *v2.TaskManager) (any, error) {
		if n.Config.Runtime == config.Crun {
			return task.NewManager(ic.Context, upstream, nodefs.Crun, node)
		}
		return task.NewManager(ic.Context, upstream, nodefs.Bin+"/runc", node)
	})
	wrap(uri(plugins.ServicePlugin, services.TasksService), func(ic *plugin.InitContext, upstream tasks.TasksClient) (any, error) {
		db, dbErr := single[*metadata.DB](ic, plugins.MetadataPlugin)
		publisher, eventsErr := single[events.Publisher](ic, plugins.EventPlugin)
		if err := errors.Join(dbErr, eventsErr); err != nil {
			return nil, err
		}
		m := monitor.New(ctx, monitor.Options{Node: node, Memory: n.Allowance.MemoryBytes, Bundles: nodefs.Bundles, OOMKilled: func(id string) {
			if err := publisher.Publish(namespaces.WithNamespace(ctx, task.Namespace), runtime.TaskOOMEventTopic, &eventtypes.TaskOOM{ContainerID: id}); err != nil {
				log.G(ctx).WithError(err).Warn("report an OOM kill")
			}
		}})
		go m.Run(ctx)
		if n.Kernel.Autogroup && !n.Controls(cgroup.CPU) {
			go priority.WeighSessions(ctx, m.PIDs)
		}
		supervisor.AddCheck("the monitor of containers", func(ctx context.Context) health.Report {
			report := m.Check(ctx)
			report.Add(checkVisibility(node, v1Err))
			return report
		})
		return monitoredTasks{upstream, m, metadata.NewContainerStore(db)}, m.ServePauses(ctx, nodefs.MonitorSocket)
	})
	return nil
}

// checkVisibility says so if the host keeps a JVM from finding its memory limit.
func checkVisibility(node limits.Node, v1Err error) health.Report {
	const unseen = "%s will not see its memory limit, since %s (%v); give it -Xmx"
	if v1Err != nil {
		return health.Warning(unseen, "a JVM", "the node cannot mount the host's cgroup v1", v1Err)
	} else if !node.CoversV2() {
		return health.Report{}
	} else if err := intercept.Available(); err != nil {
		return health.Warning(unseen, "a recent JVM", "kelp's cgroup has no memory controller and pods can have no seccomp listener", err)
	}
	return health.Report{}
}

// monitoredTasks is containerd's task service, with the monitor told of each of the pods' containers.
type monitoredTasks struct {
	tasks.TasksClient
	monitor    *monitor.Monitor
	containers containers.Store
}

// Create lets no container start that is not under its limits.
func (t monitoredTasks) Create(ctx context.Context, r *tasks.CreateTaskRequest, options ...grpc.CallOption) (*tasks.CreateTaskResponse, error) {
	created, err := t.TasksClient.Create(ctx, r, options...)
	if err != nil || !task.OfPods(ctx) {
		return created, err
	}
	if err := t.add(ctx, r.ContainerID, int(created.Pid)); err != nil {
		_, undo := t.Delete(context.WithoutCancel(ctx), &tasks.DeleteTaskRequest{ContainerID: r.ContainerID})
		return nil, errors.Join(fmt.Errorf("monitor the container: %w", err), undo)
	}
	return created, nil
}

func (t monitoredTasks) add(ctx context.Context, id string, pid int) error {
	c, err := t.containers.Get(ctx, id)
	if err != nil {
		return err
	}
	watched := monitor.Task{ID: id, PID: pid, Spec: &specs.Spec{}, GVisor: c.Runtime.Name == gvisor.RuntimeType}
	if err := json.Unmarshal(c.Spec.GetValue(), watched.Spec); err != nil {
		return err
	}
	return t.monitor.Add(watched)
}

// Start waits for the end of a pause, unless it starts a command in a running container: that may be a probe.
func (t monitoredTasks) Start(ctx context.Context, r *tasks.StartRequest, options ...grpc.CallOption) (*tasks.StartResponse, error) {
	if r.ExecID == "" {
		started, err := t.monitor.Starting(ctx, r.ContainerID)
		if err != nil {
			return nil, errgrpc.ToGRPC(err)
		}
		defer started()
	}
	return t.TasksClient.Start(ctx, r, options...)
}

// Update gives the new limits to the runtime, for any cgroup, and then to the monitor.
func (t monitoredTasks) Update(ctx context.Context, r *tasks.UpdateTaskRequest, options ...grpc.CallOption) (*emptypb.Empty, error) {
	var resources specs.LinuxResources
	if err := json.Unmarshal(r.GetResources().GetValue(), &resources); err != nil {
		return nil, errgrpc.ToGRPCf(errdefs.ErrInvalidArgument, "read the resources: %v", err)
	}
	updated, err := t.TasksClient.Update(ctx, r, options...)
	if err != nil || !task.OfPods(ctx) {
		return updated, err
	}
	return updated, t.monitor.Update(r.ContainerID, &resources)
}

// Delete has the monitor forget a container once it is gone.
func (t monitoredTasks) Delete(ctx context.Context, r *tasks.DeleteTaskRequest, options ...grpc.CallOption) (*tasks.DeleteResponse, error) {
	deleted, err := t.TasksClient.Delete(ctx, r, options...)
	if task.OfPods(ctx) && (err == nil || errdefs.IsNotFound(errgrpc.ToNative(err))) {
		t.monitor.Remove(r.ContainerID)
	}
	return deleted, err
}

// Metrics takes figures from the monitor, but for the containers whose cgroups have them.
func (t monitoredTasks) Metrics(ctx context.Context, r *tasks.MetricsRequest, options ...grpc.CallOption) (*tasks.MetricsResponse, error) {
	filter, err := filters.ParseAll(r.Filters...)
	if err != nil || !task.OfPods(ctx) {
		return t.TasksClient.Metrics(ctx, r, options...)
	}
	measured, inCgroups := t.monitor.Measure(ctx, func(id string) bool { return filter.Match(taskFields(id)) })
	all := &tasks.MetricsResponse{}
	if len(inCgroups) > 0 {
		rest := &tasks.MetricsRequest{}
		for _, id := range inCgroups {
			rest.Filters = append(rest.Filters, "id=="+id)
		}
		if all, err = t.TasksClient.Metrics(ctx, rest, options...); err != nil {
			return nil, err
		}
	}
	for _, f := range measured {
		data, err := typeurl.MarshalAnyToProto(asCgroup(f))
		if err != nil {
			return nil, err
		}
		all.Metrics = append(all.Metrics, &types.Metric{Timestamp: timestamppb.New(f.Time), ID: f.ID, Data: data})
	}
	return all, nil
}

// taskFields shows a filter the task with this ID.
type taskFields string

// Field implements filters.Adaptor.
func (id taskFields) Field(path []string) (string, bool) {
	switch path[0] {
	case "id":
		return string(id), true
	case "namespace":
		return task.Namespace, true
	}
	return "", false
}

// asCgroup gives figures the shape of a cgroup's, which is what CRI reads.
func asCgroup(f monitor.Figures) *stats.Metrics {
	return &stats.Metrics{
		Pids: &stats.PidsStat{Current: f.Threads},
		CPU: &stats.CPUStat{
			UsageUsec:  uint64((f.User + f.System).Microseconds()),
			UserUsec:   uint64(f.User.Microseconds()),
			SystemUsec: uint64(f.System.Microseconds()),
		},
		Memory: &stats.MemoryStat{
			Usage:      f.Resident,
			UsageLimit: cmp.Or(f.Limits.Memory, math.MaxUint64),
			Anon:       f.Anon,
			File:       f.File + f.Shared,
			FileMapped: f.File + f.Shared,
			Shmem:      f.Shared,
			SwapUsage:  f.Swap,
			Pgfault:    f.MinorFaults + f.MajorFaults,
			Pgmajfault: f.MajorFaults,
		},
		// CRI looks here for the reason when a container has been killed.
		MemoryEvents: &stats.MemoryEvents{OomKill: f.OOMKills},
	}
}
