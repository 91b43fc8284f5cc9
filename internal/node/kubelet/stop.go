package kubelet

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/contract/podstop"
)

const (
	// runtimeTime is how long containerd may take over a call, beyond the wait
	// that the call asks for.
	runtimeTime = 30 * time.Second
	// listTime is how long it may take to answer at all.
	listTime = 10 * time.Second
	// minimumGrace is what upstream gives a container whose hook, or whose wait
	// for other containers, has used up the pod's grace period.
	minimumGrace = 2 * time.Second
	// maximumGrace keeps any number of seconds from overflowing a Duration.
	maximumGrace = 365 * 24 * time.Hour
	maxStopNotes = 20
)

// StopPods is podstop.Command. It stops the pods as the kubelet would at a
// node's shutdown, but goes by the runtime alone, since a worker's API may be
// away and its kubelet with it.
func StopPods(ctx context.Context, n *plan.Node, input io.Reader, output io.Writer) error {
	graceful, cutShort := context.WithCancel(ctx)
	defer cutShort()
	go func() {
		_, _ = io.Copy(io.Discard, input)
		cutShort()
	}()
	conn, err := dialRuntime()
	if err != nil {
		return err
	}
	defer conn.Close()
	s := &stopper{runtime: runtimeapi.NewRuntimeServiceClient(conn), nodeIP: n.IP().String(), output: output}
	if err := podstop.Begin(time.Now()); err != nil {
		// A program that exits with 0 on its stop signal would pass for finished.
		s.note("the pods are killed, since the stop cannot be recorded: %v", err)
		cutShort()
	}
	var announced sync.WaitGroup
	defer announced.Wait()
	announced.Go(func() { announceStop(ctx, n) })
	go func() {
		for range time.Tick(podstop.Heartbeat) {
			s.update(func() {})
		}
	}()
	if err := s.stopAll(graceful); err != nil {
		s.note("%v", err)
		return err
	}
	return os.WriteFile(podstop.DoneFile, nil, 0o600)
}

// StopAbandonedPods stops the pods of a node that is no longer in its cluster.
func StopAbandonedPods(ctx context.Context) error {
	conn, err := dialRuntime()
	if err != nil {
		return err
	}
	defer conn.Close()
	return (&stopper{runtime: runtimeapi.NewRuntimeServiceClient(conn), output: io.Discard}).stopAll(ctx)
}

// dialRuntime returns a connection whose calls wait for a containerd that restarts.
func dialRuntime() (*grpc.ClientConn, error) {
	return grpc.NewClient("unix://"+nodefs.ContainerdSocket, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.WaitForReady(true), grpc.MaxCallRecvMsgSize(16<<20)))
}

// A stopper stops containers. The end of the context that its methods get does
// not abort them: it ends the containers' grace.
type stopper struct {
	runtime runtimeapi.RuntimeServiceClient
	nodeIP  string
	output  io.Writer

	mu      sync.Mutex
	waiting map[string]podstop.Pod
	notes   []string
}

// stopAll returns once no container runs.
func (s *stopper) stopAll(graceful context.Context) error {
	// A start that was under way may add a container, and a stop may fail.
	const rounds = 3
	for round := 0; ; round++ {
		pods, err := s.runningPods()
		if err != nil || len(pods) == 0 {
			return err
		} else if round == rounds {
			return fmt.Errorf("pod %s does not stop", pods[0].Name)
		}
		s.update(func() {
			s.waiting = map[string]podstop.Pod{}
			for _, pod := range pods {
				s.waiting[pod.sandbox] = pod.Pod
			}
		})
		// As upstream, critical pods go last, since the others may need them.
		for _, critical := range []bool{false, true} {
			var all sync.WaitGroup
			for _, pod := range pods {
				if pod.critical == critical {
					all.Go(func() { s.stopPod(graceful, pod) })
				}
			}
			all.Wait()
		}
	}
}

// runningPod is a pod with the containers of it that run.
type runningPod struct {
	podstop.Pod
	sandbox  string
	critical bool
	// turns has the containers by the order in which they get their stop signal.
	turns map[int][]*runtimeapi.Container
}

func (s *stopper) runningPods() ([]*runningPod, error) {
	ctx, cancel := context.WithTimeout(context.Background(), listTime)
	defer cancel()
	running, err := s.runtime.ListContainers(ctx, &runtimeapi.ListContainersRequest{
		Filter: &runtimeapi.ContainerFilter{State: &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_RUNNING}},
	})
	if err != nil {
		return nil, fmt.Errorf("list the containers: %w", err)
	}
	pods := map[string]*runningPod{}
	for _, c := range running.Containers {
		pod := pods[c.PodSandboxId]
		if pod == nil {
			pod = &runningPod{sandbox: c.PodSandboxId, critical: c.Annotations[criticalAnnotation] == "true", turns: map[int][]*runtimeapi.Container{}}
			pod.Name = c.Labels[kubelettypes.KubernetesPodNamespaceLabel] + "/" + c.Labels[kubelettypes.KubernetesPodNameLabel]
			grace, _ := strconv.ParseInt(c.Annotations["io.kubernetes.pod.terminationGracePeriod"], 10, 64)
			pod.GraceSeconds = min(grace, int64(maximumGrace/time.Second))
			pods[c.PodSandboxId] = pod
		}
		turn, _ := strconv.Atoi(c.Annotations[turnAnnotation])
		pod.turns[turn] = append(pod.turns[turn], c)
	}
	return slices.Collect(maps.Values(pods)), nil
}

// stopPod runs all of a pod's preStop hooks at once. Each container gets its
// stop signal after its own hook, and after the end of those of earlier turns.
func (s *stopper) stopPod(graceful context.Context, pod *runningPod) {
	deadline := time.Now().Add(time.Duration(pod.GraceSeconds) * time.Second)
	grace, cancel := context.WithDeadline(graceful, deadline)
	defer cancel()
	earlier := make(chan struct{})
	close(earlier)
	for _, turn := range slices.Sorted(maps.Keys(pod.turns)) {
		before, ended := earlier, make(chan struct{})
		var containers sync.WaitGroup
		for _, c := range pod.turns[turn] {
			containers.Go(func() {
				if err := s.runPreStop(grace, c); err != nil && graceful.Err() == nil {
					s.note("the preStop hook of container %s in pod %s failed: %v", c.GetMetadata().GetName(), pod.Name, err)
				}
				select {
				case <-before:
				case <-grace.Done():
				}
				if err := s.stopContainer(graceful, c.Id, max(time.Until(deadline), minimumGrace)); err != nil {
					s.note("container %s in pod %s did not stop: %v", c.GetMetadata().GetName(), pod.Name, err)
				}
			})
		}
		go func() {
			containers.Wait()
			<-before
			close(ended)
		}()
		earlier = ended
	}
	<-earlier
	s.update(func() { delete(s.waiting, pod.sandbox) })
}

// stopContainer sends the stop signal, and SIGKILL after grace or when graceful ends.
func (s *stopper) stopContainer(graceful context.Context, id string, grace time.Duration) error {
	stop := func(ctx context.Context, grace time.Duration) error {
		ctx, cancel := context.WithTimeout(ctx, grace+runtimeTime)
		defer cancel()
		_, err := s.runtime.StopContainer(ctx, &runtimeapi.StopContainerRequest{ContainerId: id, Timeout: int64(grace.Round(time.Second) / time.Second)})
		return err
	}
	if err := stop(graceful, grace); graceful.Err() == nil {
		return err
	}
	return stop(context.Background(), 0)
}

func (s *stopper) note(format string, args ...any) {
	s.update(func() {
		if len(s.notes) < maxStopNotes {
			s.notes = append(s.notes, fmt.Sprintf(format, args...))
		}
	})
}

// update changes the progress, and reports it.
func (s *stopper) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	waiting := slices.SortedFunc(maps.Values(s.waiting), func(a, b podstop.Pod) int { return cmp.Compare(a.Name, b.Name) })
	// The pods are stopped whether or not anyone listens.
	_ = podstop.ProgressFormat.Write(s.output, podstop.Progress{Waiting: waiting, Notes: s.notes})
}
