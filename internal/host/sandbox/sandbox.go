// Package sandbox is the host's half of the node's namespaces; package boot is
// the half inside.
//
// The caller is the root of a user namespace. It stages the node's root in a
// mount namespace of its own, and starts kelp-init in a user namespace nested
// below. The kernel locks mounts that cross into a less privileged namespace,
// so the node can neither make a read-only mount writable nor lift a mask.
//
// The halves speak through init's standard streams: one Boot message goes in, and
// later any requests for a restart. The components' statuses come out as they change.
// When the input closes, init exits and the kernel ends every process of the node.
package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/host/delegation"
	"kelp/internal/host/sandbox/userns"
	"kelp/internal/sys/supervise"
	"kelp/internal/sys/unixsock"
	"kelp/internal/sys/untrusted"
)

// Spec says what the node sees of the host.
type Spec struct {
	// Stage is an empty folder on which the root is put together.
	Stage   string
	Payload string
	// Data becomes the node's /var.
	Data   string
	Mounts []config.Mount
	// Hide are folders that a mount of a folder above them must not expose.
	Hide []string
	// IDs is the map of the caller's user namespace.
	IDs userns.IDs
	// Cgroup, if set, holds the cgroup that becomes the node's root.
	Cgroup delegation.Subtree
	// Log takes init's own messages.
	Log io.Writer
	// OnStatus gets the statuses of the node's components, with PIDs as the
	// node sees them.
	OnStatus func([]supervise.Status)
}

// Sandbox is a running node.
type Sandbox struct {
	// Sockets is the folder that the node knows as nodefs.Sockets.
	Sockets *os.File

	guarded plan.Guarded
	init    *exec.Cmd
	input   io.WriteCloser
	done    chan struct{}
	err     error
}

// Start creates the namespaces. The node then waits for Boot, with an empty
// network namespace.
func Start(spec Spec) (*Sandbox, error) {
	output, err := supervise.Capture(spec.Log)
	if err != nil {
		return nil, err
	}
	s := &Sandbox{done: make(chan struct{})}
	var statuses io.Reader
	started := make(chan error)
	go func() {
		// Never unlocked: the thread and its mount namespace end with the goroutine.
		runtime.LockOSThread()
		var err error
		statuses, err = s.spawn(spec, output.File())
		started <- err
	}()
	if err := <-started; err != nil {
		output.Close()
		return nil, err
	}
	go func() {
		defer close(s.done)
		readStatuses(statuses, spec.OnStatus)
		failed := s.init.Wait() != nil
		output.Close()
		if failed {
			status, _ := s.init.ProcessState.Sys().(syscall.WaitStatus)
			s.err = ending(status, output.Explain(status))
		}
	}()
	return s, nil
}

// ending is the error of an init that failed for a reason. Its own last words
// have a subject, and the name of a signal has none.
func ending(status syscall.WaitStatus, reason string) error {
	if status.Signaled() {
		reason = fmt.Sprintf("the node's init ended (%s), and all of the node with it; kelp up starts it again", reason)
	}
	return errors.New(untrusted.Text(reason))
}

// spawn runs on a thread of its own, whose namespace and keyring it changes.
func (s *Sandbox) spawn(spec Spec, stderr *os.File) (statuses io.Reader, err error) {
	if err := stage(spec); err != nil {
		return nil, err
	}
	if s.guarded, err = locateGuarded(spec); err != nil {
		return nil, err
	}
	if s.Sockets, err = os.Open(filepath.Join(spec.Stage, nodefs.Sockets)); err != nil {
		return nil, err
	}
	// The user's session keyring may hold Kerberos tickets and disk keys. Where
	// keyctl is missing or filtered, the node cannot use it either.
	if _, err := unix.KeyctlInt(unix.KEYCTL_JOIN_SESSION_KEYRING, 0, 0, 0, 0); err != nil &&
		!errors.Is(err, unix.ENOSYS) && !errors.Is(err, unix.EPERM) {
		return nil, fmt.Errorf("give the node a keyring of its own: %w; free some keys, or ask for a higher kernel.keys.maxkeys", err)
	}
	s.init = &exec.Cmd{
		// Through the read-only mount, so that /proc/1/exe is no way to write to it.
		Path:   filepath.Join(spec.Stage, nodefs.Bin, "kelp-init"),
		Args:   []string{"kelp-init"},
		Env:    []string{},
		Dir:    spec.Stage,
		Stderr: stderr,
		SysProcAttr: &syscall.SysProcAttr{
			Setsid: true,
			Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID |
				unix.CLONE_NEWIPC | unix.CLONE_NEWUTS | unix.CLONE_NEWCGROUP,
			// Only once the IDs are mapped: its files in /proc and /sys would be the host's root's.
			Unshareflags:               unix.CLONE_NEWNET,
			UidMappings:                spec.IDs.UIDs.Identity(),
			GidMappings:                spec.IDs.GIDs.Identity(),
			GidMappingsEnableSetgroups: !spec.IDs.Single(),
		},
	}
	if s.input, err = s.init.StdinPipe(); err != nil {
		return nil, err
	}
	if statuses, err = s.init.StdoutPipe(); err != nil {
		return nil, err
	}
	if spec.Cgroup == "" {
		err = s.init.Start()
	} else {
		err = spec.Cgroup.InNode(s.init.Start)
	}
	if err != nil {
		return nil, fmt.Errorf("create the node's namespaces: %w", err)
	}
	return statuses, nil
}

// readStatuses returns when init has closed its output, or has sent anything else.
func readStatuses(r io.Reader, report func([]supervise.Status)) {
	for reader := plan.StatusesFormat.NewReader(r); ; {
		statuses, err := reader.Read()
		if err != nil {
			return
		}
		for i, s := range statuses {
			s.Name, s.LastExit, s.Note = untrusted.Text(s.Name), untrusted.Text(s.LastExit), untrusted.Text(s.Note)
			s.State = supervise.State(untrusted.Text(string(s.State)))
			statuses[i] = s
		}
		report(statuses)
	}
}

// PID is init's PID on the host.
func (s *Sandbox) PID() int { return s.init.Process.Pid }

// Boot hands the node its plan.
func (s *Sandbox) Boot(b plan.Boot) error {
	b.Guarded = s.guarded
	return plan.BootFormat.Write(s.input, b)
}

// Restart asks init to restart these components.
func (s *Sandbox) Restart(components []string) error {
	return plan.RestartFormat.Write(s.input, components)
}

// Dial connects to init, which serves package shell.
func (s *Sandbox) Dial(ctx context.Context) (*net.UnixConn, error) {
	return unixsock.Dial(ctx, s.Sockets, nodefs.InitSocketName)
}

// Done is closed when every process of the node has ended.
func (s *Sandbox) Done() <-chan struct{} { return s.done }

// Err says, after Done, why the node ended; nil if it was stopped cleanly.
func (s *Sandbox) Err() error { return s.err }

// Stop stops the node cleanly, or by force once ctx ends.
func (s *Sandbox) Stop(ctx context.Context) {
	_ = s.init.Process.Signal(unix.SIGTERM)
	select {
	case <-s.done:
	case <-ctx.Done():
		_ = s.init.Process.Kill()
		<-s.done
	}
}
