// Package boot is kelp-init, PID 1 of the node. It finishes the root that
// package sandbox staged, enters it, and supervises the node's components.
package boot

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"golang.org/x/sys/unix"

	"kelp/internal/layout"
	"kelp/internal/logfile"
	"kelp/internal/plan"
	"kelp/internal/sandbox"
	"kelp/internal/shell"
	"kelp/internal/supervise"
	"kelp/internal/unixsock"
)

// environment is all that the node's processes start with.
var environment = []string{"PATH=" + layout.Bin + ":/bin", "HOME=/root"}

// Run is the life of the node. The working folder is the staged root.
func Run(keeper io.Reader, statuses io.Writer) error {
	if os.Getpid() != 1 {
		return errors.New("this program is started by kelp up")
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	booted := make(chan sandbox.Boot, 1)
	go func() {
		var b sandbox.Boot
		if json.NewDecoder(keeper).Decode(&b) == nil {
			booted <- b
			_, _ = io.Copy(io.Discard, keeper)
		}
		// The keeper is gone, and its lock with it: nothing here may go on.
		os.Exit(1)
	}()

	unix.Umask(0o022)
	raiseFileLimit()
	if err := enterRoot(); err != nil {
		return fmt.Errorf("build the node's root: %w", err)
	}
	var b sandbox.Boot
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
	if b.Plan.SingleID() {
		if err := ignore(ignoredCalls()); err != nil {
			return err
		}
	}

	reaper := supervise.NewReaper()
	if err := serveShell(reaper); err != nil {
		return err
	}
	report := json.NewEncoder(statuses)
	group := supervise.Group{
		Processes: components(&b.Plan, reaper),
		Start:     reaper.Start,
		OnChange:  func(s []supervise.Status) { _ = report.Encode(s) },
	}
	return group.Run(ctx)
}

func components(n *plan.Node, reaper *supervise.Reaper) []supervise.Process {
	component := func(name string, needs ...string) supervise.Process {
		return supervise.Process{
			Name:     name,
			Command:  func() *exec.Cmd { return kube(name) },
			Needs:    needs,
			Notifies: true,
			Log:      logfile.NewWriter(layout.Logs, name),
		}
	}
	containerd := component(layout.Containerd)
	containerd.BeforeStop = func() { stopPods(reaper) }
	// It waits for the API by itself, and so loads while the control plane starts.
	node := component(layout.Node, layout.Containerd)
	if n.Worker {
		return []supervise.Process{containerd, node}
	}
	return []supervise.Process{component(layout.ControlPlane), containerd, node}
}

func kube(command string) *exec.Cmd {
	return &exec.Cmd{Path: layout.Bin + "/kelp-kube", Args: []string{"kelp-kube", command}, Env: environment}
}

// stopPods gives the containers their stop signal and a little time. It is not
// containerd's own job, since pods outlive a restart of containerd.
func stopPods(reaper *supervise.Reaper) {
	cmd := kube("stop-pods")
	cmd.Stderr = os.Stderr
	exited, err := reaper.Start(cmd)
	if err != nil {
		fmt.Fprintln(os.Stderr, "stop the pods:", err)
		return
	}
	<-exited
}

func serveShell(reaper *supervise.Reaper) error {
	dir, err := os.Open(layout.Sockets)
	if err != nil {
		return err
	}
	defer dir.Close()
	listener, err := unixsock.Listen(dir, layout.InitSocketName)
	if err != nil {
		return err
	}
	server := shell.Server{Start: reaper.Start, Env: append([]string{"KUBECONFIG=" + layout.Kubeconfig(layout.Admin)}, environment...)}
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
