package shim

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/pkg/shutdown"
	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	runc "github.com/containerd/go-runc"
	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"
	"google.golang.org/protobuf/types/known/emptypb"

	"kelp/internal/node/runtime/direct"
	"kelp/internal/node/runtime/intercept"
	"kelp/internal/node/runtime/limits"
	"kelp/internal/node/runtime/pidlimit"
	"kelp/internal/node/runtime/proctree"
	"kelp/internal/node/runtime/remap"
	"kelp/internal/node/runtime/singleid"
	"kelp/internal/node/runtime/spec"
	"kelp/internal/node/runtime/tracer"
)

// killTimeout bounds the wait for killed processes, which can hang in the kernel.
const killTimeout = 4 * time.Second

// service is the task service of one pod.
type service struct {
	taskapi.TTRPCTaskService
	node    spec.IDs
	limits  limits.Node
	tree    proctree.Tree
	tracer  tracer.Tracer
	stopper shutdown.Service
	// controllers are the node's cgroup controllers, if it has any.
	controllers []string

	mu         sync.Mutex
	containers map[string]*container
	direct     *direct.Pod
}

type container struct {
	pid       int
	bundle    string
	cgroup    string
	processes *proctree.Group
	ids       *singleid.Container
	calls     *intercept.Listener

	maxProcesses uint64
}

func newService(ctx context.Context, upstream taskapi.TTRPCTaskService, stopper shutdown.Service, node spec.IDs, controllers []string) (*service, error) {
	s := &service{TTRPCTaskService: upstream, node: node, stopper: stopper, controllers: controllers, containers: map[string]*container{}}
	var err error
	if s.limits, err = limits.ThisNode(); err != nil {
		return nil, err
	}
	bundle, err := os.Getwd()
	if err != nil {
		return nil, err
	}
	go s.stopWhenForgotten(ctx, bundle, stopper.Shutdown)
	go s.killOnExit(ctx, reaper.Default.Subscribe())
	stopper.RegisterCallback(s.tree.KillStrays)
	return s, nil
}

// RegisterTTRPC offers the service to containerd.
func (s *service) RegisterTTRPC(server *ttrpc.Server) error {
	taskapi.RegisterTTRPCTaskService(server, s)
	return nil
}

// Create fits the spec to the node, and tracks the new container.
func (s *service) Create(ctx context.Context, r *taskapi.CreateTaskRequest) (_ *taskapi.CreateTaskResponse, err error) {
	config, err := spec.Read(r.Bundle)
	if err != nil {
		return nil, err
	}
	if err := remap.Container(r, config); err != nil {
		return nil, err
	}
	pids, err := pidlimit.Load()
	if err != nil {
		return nil, err
	}
	c := &container{bundle: r.Bundle, maxProcesses: pids.ForUser(config)}
	pidlimit.Cap(config.Process, c.maxProcesses)
	if err := s.fitUser(c, r, config); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			c.close()
		}
	}()
	s.keepCPUs(config)
	var features []intercept.Feature
	if covered, err := limits.Mount(config, r.Bundle, s.limits); err != nil {
		return nil, fmt.Errorf("show the container its limits: %w", err)
	} else if covered && needsCgroupType(config) {
		features = append(features, cgroupType)
	}
	if err := s.takeCalls(ctx, c, r.ID, config, features); err != nil {
		return nil, err
	}
	spec.FitCgroups(config, s.controllers)
	c.cgroup = config.Linux.CgroupsPath
	spec.AllowPing(config, s.node)
	spec.LowerVersion(config)
	if err := spec.Write(r.Bundle, config); err != nil {
		return nil, err
	}

	created, err := s.TTRPCTaskService.Create(silenced(ctx), r)
	if err != nil {
		return nil, err
	}
	c.pid = int(created.Pid)
	if err = errors.Join(s.limits.CPUs.Confine(c.pid), pids.Confine(config, c.pid)); err == nil {
		c.processes, err = s.tree.Add(c.pid)
	}
	if err != nil {
		_, undo := s.TTRPCTaskService.Delete(ctx, &taskapi.DeleteRequest{ID: r.ID})
		return nil, errors.Join(err, undo)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.containers[r.ID] = c
	return created, nil
}

// silenced drops the log of a call. Upstream's Create returns its real errors,
// and logs one more for each container that has no cgroup.
func silenced(ctx context.Context) context.Context {
	return log.WithLogger(ctx, logrus.NewEntry(&logrus.Logger{Out: io.Discard, Level: logrus.PanicLevel}))
}

// Exec keeps the new process on the container's cores.
func (s *service) Exec(ctx context.Context, r *taskapi.ExecProcessRequest) (*emptypb.Empty, error) {
	var p specs.Process
	err := json.Unmarshal(r.GetSpec().GetValue(), &p)
	if err != nil {
		return nil, errgrpc.ToGRPCf(errdefs.ErrInvalidArgument, "read the process: %v", err)
	}
	if c, err := s.container(r.ID); err == nil {
		c.ids.FitProcess(&p)
		pidlimit.Cap(&p, c.maxProcesses)
	}
	p.ExecCPUAffinity = &specs.CPUAffinity{Initial: s.cpusOf(r.ID).String()}
	if r.Spec.Value, err = json.Marshal(p); err != nil {
		return nil, err
	}
	return s.TTRPCTaskService.Exec(ctx, r)
}

// Pids lists the container's processes.
func (s *service) Pids(_ context.Context, r *taskapi.PidsRequest) (*taskapi.PidsResponse, error) {
	c, err := s.container(r.ID)
	if err != nil {
		return nil, err
	}
	var list taskapi.PidsResponse
	for _, pid := range c.processes.PIDs() {
		list.Processes = append(list.Processes, &tasktypes.ProcessInfo{Pid: uint32(pid)})
	}
	return &list, nil
}

// Delete makes sure that a container that has stopped leaves no process.
func (s *service) Delete(ctx context.Context, r *taskapi.DeleteRequest) (*taskapi.DeleteResponse, error) {
	deleted, err := s.TTRPCTaskService.Delete(ctx, r)
	if err != nil || r.ExecID != "" {
		return deleted, err
	}
	s.mu.Lock()
	c := s.containers[r.ID]
	delete(s.containers, r.ID)
	s.mu.Unlock()
	if c != nil {
		c.kill(ctx)
		c.processes.Close()
		c.close()
	}
	return deleted, nil
}

// killOnExit ends a container's other processes when its first one ends. The
// kernel does so only for a container with a PID namespace of its own.
func (s *service) killOnExit(ctx context.Context, exits <-chan runc.Exit) {
	for exit := range exits {
		s.mu.Lock()
		for _, c := range s.containers {
			if c.pid == exit.Pid {
				go c.kill(ctx)
			}
		}
		s.mu.Unlock()
	}
}

func (c *container) kill(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), killTimeout)
	defer cancel()
	if err := c.processes.Kill(ctx); err != nil {
		log.G(ctx).WithError(err).Warn("kill the container's processes")
	}
}

func (s *service) container(id string) (*container, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.containers[id]; c != nil {
		return c, nil
	}
	return nil, errgrpc.ToGRPCf(errdefs.ErrNotFound, "container %s", id)
}
