// Package boot is kelp-init, PID 1 of the node. It finishes the root that
// package sandbox staged, enters it, and supervises the node's components.
package boot

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/boot/shellserver"
	"kelp/internal/node/settings"
	"kelp/internal/sys/health"
	"kelp/internal/sys/logfile"
	"kelp/internal/sys/supervise"
	"kelp/internal/sys/unixsock"
)

// environment is all that the node's processes start with. Logs and CronJobs go by
// UTC, whichever host the cluster is on.
var environment = []string{"PATH=" + nodefs.Bin + ":/bin", "HOME=/root", "TZ=UTC"}

// Run is the life of the node. The working folder is the staged root.
func Run(keeper io.Reader, statuses io.Writer) error {
	if os.Getpid() != 1 {
		return errors.New("this program is started by kelp up")
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	booted := make(chan plan.Boot, 1)
	var group supervise.Group
	go func() {
		if b, err := plan.BootFormat.Read(keeper); err == nil {
			booted <- b
			restartAsAsked(keeper, &group)
		}
		// The keeper is gone, and its lock with it: nothing here may go on.
		os.Exit(1)
	}()

	unix.Umask(0o022)
	raiseFileLimit()
	raiseLockedMemoryLimit()
	if err := enterRoot(); err != nil {
		return fmt.Errorf("build the node's root: %w", err)
	}
	var b plan.Boot
	select {
	case b = <-booted:
	case <-ctx.Done():
		return nil
	}
	if len(b.Plan.Cgroups) > 0 {
		if err := openCgroups(); err != nil {
			return fmt.Errorf("divide the node's cgroup: %w", err)
		}
	}
	if err := furnish(&b); err != nil {
		return fmt.Errorf("build the node's root: %w", err)
	}
	if err := settings.Store(b.Settings, func(s plan.Settings) error { return writeResolvConf(&b.Plan, s) }); err != nil {
		return fmt.Errorf("store the node's settings: %w", err)
	}

	reaper := supervise.NewReaper()
	start := reaper.Start
	if b.Plan.SingleID() {
		var err error
		if start, err = withoutOwners(start); err != nil {
			return err
		}
	}
	if err := serveShell(start); err != nil {
		return err
	}
	// With no checks, it only shows that this process answers.
	if err := new(health.Server).Listen(nodefs.Sockets, nodefs.Init); err != nil {
		return err
	}
	group.Processes, group.Start = components(&b.Plan, reaper), start
	group.OnChange = func(s []supervise.Status) { _ = plan.StatusesFormat.Write(statuses, s) }
	return group.Run(recordStop(ctx))
}

// restartAsAsked returns when the keeper has closed its end.
func restartAsAsked(keeper io.Reader, group *supervise.Group) {
	for requests := plan.RestartFormat.NewReader(keeper); ; {
		names, err := requests.Read()
		if err != nil {
			return
		}
		for _, name := range names {
			group.Restart(name)
		}
	}
}

func components(n *plan.Node, reaper *supervise.Reaper) []supervise.Process {
	component := func(name string, needs ...string) supervise.Process {
		return supervise.Process{
			Name:     name,
			Command:  func() *exec.Cmd { return kube(name) },
			Needs:    needs,
			Notifies: true,
			Log:      logfile.NewWriter(nodefs.Logs, name),
		}
	}
	containerd := component(nodefs.Containerd)
	containerd.BeforeStop = func() { stopPods(reaper) }
	// It waits for the API by itself, and so loads while the control plane starts.
	node := component(nodefs.Node, nodefs.Containerd)
	if n.Role.IsWorker() {
		return []supervise.Process{containerd, node}
	}
	return []supervise.Process{component(nodefs.ControlPlane), containerd, node}
}

func kube(command string) *exec.Cmd {
	name := "kelp-kube"
	if command == nodefs.Node {
		name = "kubelet" // Tools that look after a node find it by this name.
	}
	return &exec.Cmd{Path: nodefs.Bin + "/kelp-kube", Args: []string{name, command}, Env: environment}
}

func serveShell(start supervise.StartFunc) error {
	dir, err := os.Open(nodefs.Sockets)
	if err != nil {
		return err
	}
	defer dir.Close()
	listener, err := unixsock.Listen(dir, nodefs.InitSocketName)
	if err != nil {
		return err
	}
	server := shellserver.Server{Start: start, Env: append([]string{"KUBECONFIG=" + nodefs.Kubeconfig(nodefs.Admin)}, environment...)}
	go server.Serve(listener)
	return nil
}

// raiseFileLimit lets the node's programs open as many files as the host
// allows. Go would hand its children the soft limit that it started with.
func raiseFileLimit() {
	var limit syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) == nil {
		// Some programs close every possible descriptor, one by one.
		limit.Cur = min(limit.Max, 1<<20)
		_ = syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)
	}
}

// raiseLockedMemoryLimit gives pods all that the user may lock. RDMA locks its buffers,
// and CAP_IPC_LOCK lifts the limit only for the host's root.
func raiseLockedMemoryLimit() {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) == nil {
		limit.Cur = limit.Max
		_ = unix.Setrlimit(unix.RLIMIT_MEMLOCK, &limit)
	}
}
