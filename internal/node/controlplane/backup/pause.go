package backup

import (
	"context"
	"fmt"
	"io"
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

// stopTime is how long a process that is held up in the kernel may take to stop.
const stopTime = 10 * time.Second

// pauseWriters stops the containers that can write to a volume, so that a copy
// is what a crash would have left. It uses signals, since a node may have no
// cgroup to freeze.
func pauseWriters(ctx context.Context) (resume func(), err error) {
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
	stopped, err := stopAll(ctx, runningWriters, toGuard)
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
func stopAll(ctx context.Context, running func(signalled map[int]bool) ([]int, error), guard io.Writer) (map[int]bool, error) {
	stopped := map[int]bool{}
	// A process may fork as it is stopped, so look until none runs.
	for deadline := time.Now().Add(stopTime); ctx.Err() == nil; time.Sleep(5 * time.Millisecond) {
		pids, err := running(stopped)
		if err != nil || len(pids) == 0 || time.Now().After(deadline) {
			return stopped, err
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
func runningWriters(signalled map[int]bool) ([]int, error) {
	data, err := mountinfo.GetMounts(mountinfo.SingleEntryFilter(nodefs.Var))
	if err != nil {
		return nil, err
	} else if len(data) == 0 {
		return nil, fmt.Errorf("%s is not a mount point", nodefs.Var)
	}
	all, err := procfs.AllProcs()
	if err != nil {
		return nil, err
	}
	writes := map[string]bool{mountNamespace(os.Getpid()): false}
	var pids []int
	for _, p := range all {
		namespace := mountNamespace(p.PID)
		if _, known := writes[namespace]; !known && namespace != "" {
			writes[namespace] = mountsVolume(p.PID, data[0])
		}
		if (writes[namespace] || isGVisor(p)) && runs(p.PID, signalled[p.PID]) {
			pids = append(pids, p.PID)
		}
	}
	return pids, nil
}

// mountNamespace is empty for a process that has ended.
func mountNamespace(pid int) string {
	name, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/mnt", pid))
	return name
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

// isGVisor reports whether p is a gVisor kernel, which writes to files that it
// has no mount of.
func isGVisor(p procfs.Proc) bool {
	args, _ := p.CmdLine()
	return len(args) > 0 && args[0] == "runsc-sandbox"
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
