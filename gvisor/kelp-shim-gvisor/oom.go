package main

import (
	"context"
	"fmt"
	"os"
	"path"
	"strings"

	"github.com/containerd/containerd/api/events"
	"github.com/containerd/containerd/runtime"
	"github.com/containerd/containerd/runtime/v2/task"
	"github.com/containerd/log"
)

const (
	// lostStatus is upstream's exit status for a container whose sandbox died.
	lostStatus   = 128
	killedStatus = 128 + 9
)

// Wait reports a container as killed for its memory if it died with its sandbox,
// or by SIGKILL, after the kernel had killed in the pod's cgroup.
func (s *service) Wait(ctx context.Context, r *task.WaitRequest) (*task.WaitResponse, error) {
	exit, err := s.Shim.Wait(ctx, r)
	if err != nil || r.ExecID != "" || (exit.ExitStatus != lostStatus && exit.ExitStatus != killedStatus) {
		return exit, err
	}
	if s.oomKills() <= s.earlierKills.Load() {
		return exit, nil
	}
	exit.ExitStatus = killedStatus
	if err := s.events.Publish(ctx, runtime.TaskOOMEventTopic, &events.TaskOOM{ContainerID: r.ID}); err != nil {
		log.G(ctx).WithError(err).Warn("report the OOM kill")
	}
	return exit, nil
}

// podOOMKills counts the kernel's kills in the pod's cgroup, if the helper has
// moved this process below one.
func podOOMKills() (kills uint64) {
	own, _ := os.ReadFile("/proc/self/cgroup")
	_, leaf, _ := strings.Cut(strings.TrimSpace(string(own)), "0::")
	if pod, name := path.Split(leaf); name == "gvisor" {
		counts, _ := os.ReadFile(path.Join("/sys/fs/cgroup", pod, "memory.events"))
		_, count, _ := strings.Cut(string(counts), "\noom_kill ")
		_, _ = fmt.Sscan(count, &kills)
	}
	return kills
}
