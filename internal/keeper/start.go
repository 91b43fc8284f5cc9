package keeper

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"kelp/internal/cgroup"
	"kelp/internal/member"
	"kelp/internal/net/uplink"
	"kelp/internal/plan"
	"kelp/internal/state"
	"kelp/internal/userns"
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
)

// Launch is all that a keeper needs to know. It is the first message on the
// keeper's input; the second, if any, lets it outlive its parent.
type Launch struct {
	Cluster state.Cluster `json:"cluster"`
	// Record is as it stands on disk. The keeper adds the plan's settings once
	// the cluster has started with them.
	Record  state.Record `json:"record"`
	Plan    plan.Node    `json:"plan"`
	Mesh    *member.Mesh `json:"mesh,omitempty"`
	Files   plan.Files   `json:"files"`
	Payload string       `json:"payload"`
	// CgroupSource is where the node's cgroup comes from, if it gets one. Start
	// takes it, and fills in Cgroup.
	CgroupSource cgroup.Source  `json:"cgroupSource"`
	Cgroup       cgroup.Subtree `json:"cgroup"`
	// Notes say what this host costs.
	Notes []string `json:"notes"`
}

// Child is a keeper, as the process that started it sees it.
type Child struct {
	input io.WriteCloser
	done  chan struct{}
	err   error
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

	closeInheritedOnExec()
	cmd := userns.Command(Entry, launch.Cluster.Name)
	cmd.Dir, cmd.Stderr = "/", stderr
	cmd.ExtraFiles = []*os.File{lock, payloadLock, resultW, outside}
	cmd.SysProcAttr.Setsid = true
	c := &Child{done: make(chan struct{})}
	if c.input, err = cmd.StdinPipe(); err == nil {
		err = userns.Start(cmd, launch.Record.Node.IDs)
	}
	if err != nil {
		result.Close()
		return nil, fmt.Errorf("create a user namespace: %w", err)
	}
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
		if launch.Cgroup, err = cgroup.Take(ctx, launch.CgroupSource, launch.Cluster.Name, cmd.Process.Pid); err != nil {
			_ = cmd.Process.Kill()
			c.Abort()
			return nil, fmt.Errorf("give the cluster a cgroup: %w", err)
		}
	}
	// If this fails the keeper has ended, and Err says why.
	_ = json.NewEncoder(c.input).Encode(launch)
	return c, nil
}

// closeInheritedOnExec keeps descriptors that the user's shell left open out of
// the keeper and the node.
func closeInheritedOnExec() {
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		if fd, err := strconv.Atoi(entry.Name()); err == nil && fd > 2 {
			syscall.CloseOnExec(fd)
		}
	}
}

// Detach lets the keeper outlive this process.
func (c *Child) Detach() {
	// If this fails the keeper has ended, as it might a moment later.
	_ = json.NewEncoder(c.input).Encode(true)
	c.input.Close()
}

// Abort ends a keeper that is not detached, at once, and waits for it.
func (c *Child) Abort() {
	c.input.Close()
	<-c.done
}

// Done is closed when the keeper has ended.
func (c *Child) Done() <-chan struct{} { return c.done }

// Err says, after Done, why the keeper failed; nil if it was stopped.
func (c *Child) Err() error { return c.err }
