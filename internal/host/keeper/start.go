package keeper

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"kelp/internal/contract/member"
	"kelp/internal/contract/plan"
	"kelp/internal/host/delegation"
	"kelp/internal/host/images"
	"kelp/internal/host/net/inbound"
	"kelp/internal/host/net/uplink"
	"kelp/internal/host/sandbox/userns"
	"kelp/internal/host/state"
	"kelp/internal/sys/supervise"
	"kelp/internal/sys/wire"
)

// Entry is the first argument of a process that must call Main.
const Entry = "internal-keeper"

// The descriptors that a keeper starts with, after the standard three.
const (
	fdLock = iota + 3
	fdPayloadLock
	// fdResult takes the reason for a failure.
	fdResult
	// fdOutside reaches the parent, for what no user namespace can do.
	fdOutside
	// fdOwners and fdRegistryOwners are each an inbound.OwnersSocket, if root may use the cluster's ports.
	fdOwners
	fdRegistryOwners
)

// Launch is all that a keeper needs to know. It is the first message on the
// keeper's input; the second, if any, lets it outlive its parent.
type Launch struct {
	Cluster state.Cluster `json:"cluster"`
	// Record is as it stands on disk. The keeper adds the plan's settings once
	// the cluster has started with them.
	Record  state.Record    `json:"record"`
	Plan    plan.Node       `json:"plan"`
	Mesh    *member.Mesh    `json:"mesh,omitempty"`
	Files   plan.Files      `json:"files"`
	Images  images.Gathered `json:"images"`
	Payload string          `json:"payload"`
	// CgroupSource is where the node's cgroup comes from, if it gets one. Start
	// takes it, and fills in Cgroup.
	CgroupSource delegation.Source  `json:"cgroupSource"`
	Cgroup       delegation.Subtree `json:"cgroup"`
	// AdmitRoot opens the ports on loopback to the host's root too.
	AdmitRoot bool `json:"admitRoot,omitempty"`
	// Notes say what this host costs.
	Notes []string `json:"notes"`
}

var (
	launchFormat = wire.Format[Launch]{MaxBytes: 256 << 20}
	detachFormat = wire.Format[bool]{MaxBytes: 8}
)

// Child is a keeper, as the process that started it sees it.
type Child struct {
	process *os.Process
	input   io.WriteCloser
	done    chan struct{}
	err     error
}

// Start starts a keeper, which takes over both locks. Until Detach, it ends
// with this process.
func Start(ctx context.Context, launch Launch, lock, payloadLock *os.File) (*Child, error) {
	node := launch.Cluster.Node()
	if err := errors.Join(os.MkdirAll(node.Logs(), 0o700), os.MkdirAll(node.Stage(), 0o700), os.MkdirAll(node.Data(), 0o755), os.Chmod(node.Data(), 0o755)); err != nil {
		return nil, err
	}
	// Only a crash of the Go runtime is written here.
	stderr, err := os.OpenFile(filepath.Join(node.Logs(), Keeper+".log"), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	defer stderr.Close()
	result, resultW, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer resultW.Close()
	outside, err := uplink.Outside(launch.Plan.Config.Network)
	if err != nil {
		result.Close()
		return nil, err
	}
	defer outside.Close()

	supervise.CloseInheritedOnExec()
	cmd := userns.Command(Entry, launch.Cluster.Name)
	cmd.Dir, cmd.Stderr = "/", stderr
	cmd.ExtraFiles = []*os.File{lock, payloadLock, resultW, outside}
	for fd := fdOwners; launch.AdmitRoot && fd <= fdRegistryOwners; fd++ {
		owners, err := inbound.OwnersSocket()
		if err != nil {
			result.Close()
			return nil, err
		}
		defer owners.Close()
		cmd.ExtraFiles = append(cmd.ExtraFiles, owners)
	}
	cmd.SysProcAttr.Setsid = true
	c := &Child{done: make(chan struct{})}
	if c.input, err = cmd.StdinPipe(); err == nil {
		err = userns.Start(cmd, launch.Record.Node.IDs)
	}
	if err != nil {
		result.Close()
		return nil, fmt.Errorf("create a user namespace: %w", err)
	}
	c.process = cmd.Process
	recordHolder(lock, cmd.Process.Pid)
	go func() {
		defer close(c.done)
		defer result.Close()
		reason, _ := io.ReadAll(result)
		if err := cmd.Wait(); len(reason) > 0 {
			c.err = errors.New(string(reason))
		} else if err != nil {
			c.err = fmt.Errorf("the keeper ended: %w", err)
		}
	}()
	if launch.CgroupSource != "" {
		if launch.Cgroup, err = delegation.Take(ctx, launch.CgroupSource, launch.Cluster.Name, cmd.Process.Pid); err != nil {
			_ = cmd.Process.Kill()
			c.Abort()
			return nil, fmt.Errorf("give the cluster a cgroup: %w", err)
		}
	}
	// If this fails the keeper has ended, and Err says why.
	_ = launchFormat.Write(c.input, launch)
	return c, nil
}

// Detach lets a keeper that has answered outlive this process.
func (c *Child) Detach() {
	// If this fails the keeper has ended, as it might a moment later.
	_ = detachFormat.Write(c.input, true)
	c.input.Close()
}

// abortTime is how long Abort waits for each of its two tries.
const abortTime = 5 * time.Second

// Abort ends a keeper that is not detached, at once, and waits for it. One that
// does not end is killed, and its processes die with it.
func (c *Child) Abort() {
	c.input.Close()
	// A keeper that was stopped by a signal must run to end a node that was too.
	for _, signal := range []os.Signal{syscall.SIGCONT, syscall.SIGKILL} {
		_ = c.process.Signal(signal)
		select {
		case <-c.done:
			return
		case <-time.After(abortTime):
		}
	}
}

// Done is closed when the keeper has ended.
func (c *Child) Done() <-chan struct{} { return c.done }

// Err says, after Done, why the keeper failed; nil if it was stopped.
func (c *Child) Err() error { return c.err }
