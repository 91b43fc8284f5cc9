package monitor

import (
	"context"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"path"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/moby/sys/mountinfo"
	"github.com/prometheus/procfs"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/snapshot"
	"kelp/internal/sys/subpath"
)

const (
	// stopTime is how long a process that is held up in the kernel may take to stop.
	stopTime = 10 * time.Second

	allStarts = math.MaxInt32
)

// Starting waits for the end of any pause, and holds off the next until started is called.
func (m *Monitor) Starting(ctx context.Context, id string) (started func(), _ error) {
	if err := m.starts.Acquire(ctx, 1); err != nil {
		return nil, fmt.Errorf("wait for the end of a snapshot: %w", err)
	}
	return func() {
		m.starts.Release(1)
		m.mu.Lock()
		defer m.mu.Unlock()
		if c := m.containers[id]; c != nil && m.memoryLimit(c) > 0 {
			c.memory.hurryUntil = time.Now().Add(youth)
			m.wake()
		}
	}, nil
}

// pause stops the containers that can write to a volume. It uses signals, since a node
// may have no cgroup to freeze.
func (m *Monitor) pause(ctx context.Context) (resume func(), _ error) {
	// A start that hangs must not cost the snapshot. Its container is stopped with the others.
	patience, cancel := context.WithTimeout(ctx, stopTime)
	defer cancel()
	gated := m.starts.Acquire(patience, allStarts) == nil
	m.setPaused(true)
	end := func() {
		if m.setPaused(false); gated {
			m.starts.Release(allStarts)
		}
	}
	running, err := m.runningWriters()
	var letGo func()
	if err == nil {
		letGo, err = stop(ctx, running)
	}
	if err != nil {
		end()
		return nil, err
	}
	return func() { letGo(); end() }, nil
}

func (m *Monitor) setPaused(paused bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.paused = paused
}

// A lister returns the processes that are still to be stopped.
type lister func(signalled map[int]bool) []int

func stop(ctx context.Context, running lister) (resume func(), err error) {
	// The guard lets them go on when its input ends, as it does if this process is killed.
	guard := exec.Command("/bin/sh", "-c", "kill -CONT $(cat)")
	guard.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	toGuard, err := guard.StdinPipe()
	if err == nil {
		err = guard.Start()
	}
	if err != nil {
		return nil, err
	}
	stopped, err := stopAll(ctx, running, toGuard)
	resume = func() {
		for pid := range stopped {
			_ = syscall.Kill(pid, syscall.SIGCONT) // It may have been killed.
		}
		toGuard.Close()
		_ = guard.Wait()
	}
	if err != nil {
		resume()
		return nil, err
	}
	return resume, nil
}

// stopAll stops the processes that running lists, each only once the guard knows
// of it. It returns those that it has stopped, even if it fails.
func stopAll(ctx context.Context, running lister, guard io.Writer) (map[int]bool, error) {
	stopped := map[int]bool{}
	// A process may fork as it is stopped, so look until none runs.
	for deadline := time.Now().Add(stopTime); ctx.Err() == nil; time.Sleep(5 * time.Millisecond) {
		pids := running(stopped)
		if len(pids) == 0 || time.Now().After(deadline) {
			return stopped, nil
		}
		for _, pid := range pids {
			if !stopped[pid] {
				if _, err := fmt.Fprintln(guard, pid); err != nil {
					return stopped, fmt.Errorf("the process that would let them go on has ended: %w", err)
				}
				stopped[pid] = true
			}
			_ = syscall.Kill(pid, syscall.SIGSTOP) // It may have ended.
		}
	}
	return stopped, ctx.Err()
}

// runningWriters lists the processes of containers that mount a volume for
// writing, but for those that are stopped.
func (m *Monitor) runningWriters() (lister, error) {
	data, err := mountinfo.GetMounts(mountinfo.SingleEntryFilter(nodefs.Var))
	if err != nil {
		return nil, err
	} else if len(data) == 0 {
		return nil, fmt.Errorf("%s is not a mount point", nodefs.Var)
	}
	writers := m.all(func(c *container) bool { return c.Sandbox == "" || c.isSandbox() })
	m.census.Update()
	writers = slices.DeleteFunc(writers, func(c *container) bool {
		// gVisor's kernel writes to files that it has no mount of.
		return !c.isSandbox() && !slices.ContainsFunc(c.processes.PIDs(), func(pid int) bool { return mountsVolume(pid, data[0]) })
	})
	return func(signalled map[int]bool) (pids []int) {
		m.census.Update()
		for _, c := range writers {
			if c.isSandbox() {
				// The other processes can do nothing without the kernel, which traces them.
				pids = append(pids, slices.DeleteFunc(c.processes.PIDs(), func(pid int) bool { return pid != c.PID })...)
			} else {
				pids = append(pids, c.processes.PIDs()...)
			}
		}
		return slices.DeleteFunc(pids, func(pid int) bool { return !runs(pid, signalled[pid]) })
	}, nil
}

func mountsVolume(pid int, data *mountinfo.Info) bool {
	table, err := os.Open(fmt.Sprintf("/proc/%d/mountinfo", pid))
	if err != nil {
		return false
	}
	defer table.Close()
	mounts, _ := mountinfo.GetMountsFromReader(table, nil)
	return slices.ContainsFunc(mounts, func(m *mountinfo.Info) bool {
		return m.Major == data.Major && m.Minor == data.Minor && strings.HasPrefix(m.Options, "rw") &&
			subpath.Within(m.Root, data.Root) && snapshot.ReachesVolumes(path.Join(nodefs.Var, strings.TrimPrefix(m.Root, data.Root)))
	})
}

// runs reports whether a process can go on. One that a tracer holds will, unless
// it has been signalled to stop.
func runs(pid int, signalled bool) bool {
	threads, _ := procfs.AllThreads(pid)
	return slices.ContainsFunc(threads, func(thread procfs.Proc) bool {
		stat, err := thread.Stat()
		return err == nil && !strings.Contains("TZX", stat.State) && (stat.State != "t" || !signalled)
	})
}
