// Package pidlimit keeps a fork loop in a pod from taking all of the user's processes,
// and holds containers to podPidsLimit on a node without the pids controller.
//
// Any kernel has RLIMIT_NPROC, but counts it for each user ID, over all pods. Only
// kernel.pid_max limits one container, where each PID namespace has its own.
package pidlimit

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/runtime/spec"
	"kelp/internal/sys/atomicfile"
	"kelp/internal/sys/cgroup"
)

// file is how the limits get from the kubelet's settings to the runtime. CRI has no field for them.
const file = nodefs.Run + "/pid-limits.json"

// Limits count processes and threads.
type Limits struct {
	// Host is what the user may have in all.
	Host uint64 `json:"host"`
	// Pod is podPidsLimit, or 0 for none.
	Pod uint64 `json:"pod"`
	// ByNamespace is set if kernel.pid_max is to enforce Pod.
	ByNamespace bool `json:"byNamespace"`
}

// Default is the podPidsLimit of a node whose user has set none.
func Default(n *plan.Node) int64 { return int64(n.Kernel.MaxProcesses / 4) }

// Store leaves the node's limits for Load.
func Store(n *plan.Node, podPidsLimit int64) error {
	data, err := json.Marshal(Limits{
		Host: n.Kernel.MaxProcesses, Pod: uint64(max(podPidsLimit, 0)),
		ByNamespace: n.Kernel.OwnPIDMax && !n.Controls(cgroup.PIDs),
	})
	if err != nil {
		return err
	}
	return atomicfile.Write(file, data, 0o600)
}

// Load returns the node's limits.
func Load() (l Limits, err error) {
	data, err := os.ReadFile(file)
	if err == nil {
		err = json.Unmarshal(data, &l)
	}
	if err != nil {
		return l, fmt.Errorf("read the limits on processes that the kubelet sets: %w", err)
	}
	return l, nil
}

// ForUser is the RLIMIT_NPROC of a container or a build's step. The node's own processes
// count as its root's, and so are part of that limit. They come on top of any other user's.
func (l Limits) ForUser(s *specs.Spec) uint64 {
	if s.Process.User.UID == 0 && len(s.Linux.UIDMappings) == 0 {
		return l.Host / 4 * 3
	}
	return l.Host / 2
}

// InGVisor is the RLIMIT_NPROC in a gVisor sandbox, which counts it for that pod alone.
// Each of its processes takes two or three threads of the host.
func (l Limits) InGVisor() uint64 {
	if l.Pod == 0 {
		return l.Host / 6
	}
	return min(l.Pod, l.Host/6)
}

// LimitGVisor limits the process that starts a gVisor sandbox, inside which a privileged
// container has no limit. This one is above ForUser, since a sandbox dies if it cannot start a thread.
func (l Limits) LimitGVisor(pid int) error {
	var limit unix.Rlimit
	if err := unix.Prlimit(pid, unix.RLIMIT_NPROC, nil, &limit); err != nil {
		return os.NewSyscallError("prlimit", err)
	}
	limit.Cur = min(limit.Cur, l.Host/8*7)
	return os.NewSyscallError("prlimit", unix.Prlimit(pid, unix.RLIMIT_NPROC, &limit, nil))
}

// Cap gives p an RLIMIT_NPROC of at most limit, which it cannot raise.
func Cap(p *specs.Process, limit uint64) {
	const name = "RLIMIT_NPROC"
	if i := slices.IndexFunc(p.Rlimits, func(r specs.POSIXRlimit) bool { return r.Type == name }); i >= 0 {
		p.Rlimits[i].Soft, p.Rlimits[i].Hard = min(p.Rlimits[i].Soft, limit), min(p.Rlimits[i].Hard, limit)
	} else {
		p.Rlimits = append(p.Rlimits, specs.POSIXRlimit{Type: name, Soft: limit, Hard: limit})
	}
}

// The kernel uses the PIDs below reservedPIDs only once, and none from pidCeiling up.
const reservedPIDs, pidCeiling = 300, 1 << 22

// setPIDMax skips the reserved PIDs, which would come on top of the limit at first.
// A kernel without checkpoint and restore cannot.
const setPIDMax = `cd /proc/sys/kernel
[ ! -e ns_last_pid ] || echo $1 >ns_last_pid
echo $2 >pid_max`

// PIDMax is the kernel.pid_max for the PID namespace that is made for a container, or 0 to leave it.
func (l Limits) PIDMax(s *specs.Spec) uint64 {
	if ns := spec.Namespace(s, specs.PIDNamespace); !l.ByNamespace || l.Pod == 0 || ns == nil || ns.Path != "" {
		return 0
	}
	// PID 1 is one of the limit.
	return min(reservedPIDs+max(l.Pod-1, 1), pidCeiling)
}

// SetPIDMax sets a result of PIDMax, from a shim. pid is the container's first process, which must not have
// started a program of the pod's yet: that could otherwise reach the node's files through the process that joins it here.
func SetPIDMax(pid int, pidMax uint64) error {
	if pidMax == 0 {
		return nil
	}
	var output strings.Builder
	cmd := exec.Command(nodefs.Bin+"/busybox", "sh", "-ec", setPIDMax, "sh", strconv.Itoa(reservedPIDs), strconv.FormatUint(pidMax, 10))
	cmd.Stderr = &output
	if err := runBeside(pid, cmd); err != nil {
		return fmt.Errorf("limit the container to %d processes: %w: %s", pidMax-reservedPIDs+1, err, strings.TrimSpace(output.String()))
	}
	return nil
}

// runBeside runs cmd in the PID namespace of pid. A process sees only its own namespace's settings.
func runBeside(pid int, cmd *exec.Cmd) error {
	runtime.LockOSThread()
	if err := startChildrenBeside(pid); err != nil {
		runtime.UnlockOSThread()
		return err
	}
	exits, startErr := reaper.Default.Start(cmd)
	if err := startChildrenBeside(os.Getpid()); err != nil {
		return errors.Join(startErr, err) // The thread ends with this goroutine.
	}
	runtime.UnlockOSThread()
	if startErr != nil {
		return startErr
	}
	code, err := reaper.Default.Wait(cmd, exits)
	if err == nil && code != 0 {
		err = fmt.Errorf("exit status %d", code)
	}
	return err
}

func startChildrenBeside(pid int) error {
	ns, err := os.Open(fmt.Sprintf("/proc/%d/ns/pid", pid))
	if err != nil {
		return err
	}
	defer ns.Close()
	return os.NewSyscallError("setns", unix.Setns(int(ns.Fd()), unix.CLONE_NEWPID))
}
