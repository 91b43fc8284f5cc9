package monitor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"syscall"
	"time"

	"kelp/internal/contract/nodefs"
	"kelp/internal/node/runtime/proctree"
	"kelp/internal/sys/wire"
)

// answerTime is how long a sandbox may take over a call.
const answerTime = 5 * time.Second

func controlSocket(sandbox string) string {
	return nodefs.ContainerdState + "/runsc/k8s.io/runsc-" + sandbox + ".sock"
}

// sandboxGauge is the gauge of one container in a gVisor sandbox, which alone can tell
// its containers apart. gVisor's shim scales their CPU time to that of the sandbox's
// cgroup, which here may be the whole host's, and runs a program for each reading.
type sandboxGauge struct {
	container, socket string
	processes         *proctree.Set

	mu sync.Mutex
	// last is the last answer, and sample is of the sandbox's processes just after it.
	last     proctree.Usage
	sample   proctree.Sample
	measured time.Time
	times    sandboxTimes
}

// sandboxTimes are gVisor's counts of CPU time for the container and for all of the
// sandbox's, which include time spent waiting for a CPU, and the host's for the sandbox.
type sandboxTimes struct{ own, all, host time.Duration }

// since gives the container its part of what the host has counted since last.
func (t sandboxTimes) since(last sandboxTimes) time.Duration {
	own, all, host := t.own-last.own, t.all-last.all, t.host-last.host
	if own <= 0 {
		return 0
	}
	return time.Duration(float64(max(host, 0)) * float64(own) / float64(max(all, own)))
}

// event is the sandbox's answer to containerManager.Event.
type event struct {
	Event struct {
		Data struct {
			Memory struct{ Usage struct{ Usage uint64 } }
			Pids   struct{ Current uint64 }
		}
	}
	ContainerUsage map[string]time.Duration
}

type sandboxRequest struct {
	Method string `json:"method"`
	Arg    any    `json:"arg"`
}

type sandboxReply[T any] struct {
	Success bool
	Err     string
	Result  T
}

// ask makes a call in gVisor's protocol, urpc. A pod may have taken over its sandbox, so the answer is bounded.
func ask[T any](ctx context.Context, socket, method string, arg any) (result T, _ error) {
	ctx, cancel := context.WithTimeout(ctx, answerTime)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return result, fmt.Errorf("connect to the sandbox: %w", err)
	}
	call := wire.Call[sandboxRequest, sandboxReply[T]]{Reply: wire.Format[sandboxReply[T]]{MaxBytes: 1 << 20}}
	reply, err := call.Do(ctx, conn, sandboxRequest{method, arg})
	if err == nil && !reply.Success {
		err = errors.New(reply.Err)
	}
	return reply.Result, err
}

// A sandbox is asked again once its processes have done this much. gVisor's kernel uses
// some CPU time even when idle, but memory that it gives a program shows on the host.
const (
	idleWork   = 200 * time.Millisecond
	idleFaults = 64
	idleChange = 1 << 20
)

func (g *sandboxGauge) refresh(ctx context.Context, s proctree.Sample, limit uint64) error {
	change := max(s.HeldAtMost, g.sample.HeldAtMost) - min(s.HeldAtMost, g.sample.HeldAtMost)
	if s.Ran-g.sample.Ran < idleWork && s.MinorFaults < g.sample.MinorFaults+idleFaults && change < idleChange && time.Since(g.measured) < measureLife &&
		(limit == 0 || g.last.Held() <= limit) {
		return nil
	}
	// gVisor counts the cache of files only for the whole sandbox, so the container gets the benefit of all of it.
	cache, err := ask[struct{ PageCache, Mapped uint64 }](ctx, g.socket, "Usage.Collect", struct{ Full bool }{true})
	if err != nil {
		return err
	}
	e, err := ask[event](ctx, g.socket, "containerManager.Event", g.container)
	if err != nil {
		return err
	}
	g.sample, g.measured = g.processes.Sample(), time.Now()
	times := sandboxTimes{own: e.ContainerUsage[g.container], host: g.sample.User + g.sample.System}
	for _, used := range e.ContainerUsage {
		times.all += used
	}
	resident := e.Event.Data.Memory.Usage.Usage
	files := min(resident, cache.PageCache+cache.Mapped)
	g.last.Memory = proctree.Memory{Resident: resident, Anon: resident - files, File: files}
	g.last.User, g.last.Threads, g.times = g.last.User+times.since(g.times), e.Event.Data.Pids.Current, times
	return nil
}

func (g *sandboxGauge) held(ctx context.Context, s proctree.Sample, limit uint64) (uint64, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	err := g.refresh(ctx, s, limit)
	if err == nil && limit > 0 && g.last.Held() > limit {
		// The cache may have grown between the two calls. It takes two passes to be sure.
		err = g.refresh(ctx, s, limit)
	}
	return g.last.Held(), err
}

func (g *sandboxGauge) usage(ctx context.Context, s proctree.Sample) (proctree.Usage, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	err := g.refresh(ctx, s, 0)
	return g.last, err
}

func (g *sandboxGauge) kill(ctx context.Context) error {
	const toAllProcesses = 1
	_, err := ask[struct{}](ctx, g.socket, "containerManager.Signal", struct {
		CID         string
		Signo, Mode int
	}{g.container, int(syscall.SIGKILL), toAllProcesses})
	return err
}
