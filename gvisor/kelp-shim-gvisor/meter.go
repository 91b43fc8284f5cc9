package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"gvisor.dev/gvisor/pkg/unet"
	"gvisor.dev/gvisor/pkg/urpc"
)

// A meter tells what one container of a sandbox uses. Upstream scales its CPU
// time to that of the sandbox's cgroup, which here may be the whole host's, and
// runs a program for each reading.
type meter struct {
	container string
	// socket is the sandbox's control socket, and pid its process.
	socket string
	pid    int

	mu    sync.Mutex
	last  cpuTimes
	total time.Duration
}

// cpuTimes are gVisor's counts for the container and for all of the sandbox's,
// which include time spent waiting for a CPU, and the host's for the sandbox.
type cpuTimes struct{ own, all, host time.Duration }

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

func (m *meter) call(ctx context.Context, method string, arg, result any) error {
	socket, err := unet.Connect(m.socket, false)
	if err != nil {
		return fmt.Errorf("connect to the sandbox: %w", err)
	}
	defer socket.Close()
	defer context.AfterFunc(ctx, func() { socket.Close() })()
	return urpc.NewClient(socket).Call(method, arg, result)
}

func (m *meter) event(ctx context.Context) (e event, err error) {
	err = m.call(ctx, "containerManager.Event", &m.container, &e)
	return e, err
}

// read returns the container's figures, and its CPU time so far.
func (m *meter) read(ctx context.Context) (event, time.Duration, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	e, err := m.event(ctx)
	if err != nil {
		return e, 0, err
	}
	now := cpuTimes{own: e.ContainerUsage[m.container], host: hostCPU(m.pid)}
	for _, used := range e.ContainerUsage {
		now.all += used
	}
	m.total, m.last = m.total+now.since(m.last), now
	return e, m.total, nil
}

// since gives the container its part of what the host has counted since last.
func (t cpuTimes) since(last cpuTimes) time.Duration {
	own, all, host := t.own-last.own, t.all-last.all, t.host-last.host
	switch {
	case own <= 0:
		return 0
	case t.host == 0:
		return own
	}
	return time.Duration(float64(max(host, 0)) * float64(own) / float64(max(all, own)))
}

// hostCPU returns the CPU time of a process and its descendants, which run the
// sandbox's programs, or 0 if the kernel does not list children.
func hostCPU(pid int) (used time.Duration) {
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	if len(lists) == 0 || len(fields) < 15 {
		return 0
	}
	// These are utime, stime, cutime and cstime, in ticks of 10 ms.
	for _, field := range fields[11:15] {
		ticks, _ := strconv.Atoi(field)
		used += time.Duration(ticks) * 10 * time.Millisecond
	}
	for _, list := range lists {
		children, _ := os.ReadFile(list)
		for _, word := range strings.Fields(string(children)) {
			child, _ := strconv.Atoi(word)
			used += hostCPU(child)
		}
	}
	return used
}

// exceeds reports whether the container holds more than limit in memory that is
// no cache of files. gVisor counts that cache only for the whole sandbox, so the
// container gets the benefit of all of it.
func (m *meter) exceeds(ctx context.Context, limit uint64) bool {
	if e, err := m.event(ctx); err != nil || e.Event.Data.Memory.Usage.Usage <= limit {
		return false
	}
	var sandbox struct{ PageCache, Mapped uint64 }
	if m.call(ctx, "Usage.Collect", &struct{ Full bool }{true}, &sandbox) != nil {
		return false
	}
	e, err := m.event(ctx)
	return err == nil && e.Event.Data.Memory.Usage.Usage > limit+sandbox.PageCache+sandbox.Mapped
}
