package testhost

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"
)

// Cmd is an exec.Cmd that runs on a host. Its Process has the machine's PID.
type Cmd struct {
	*exec.Cmd
	host *Host
	wait func() error
}

// errBare stops the embedded exec.Cmd from running on the machine itself.
var errBare = errors.New("a test host's command must be started through testhost.Cmd")

// Command prepares a program from the user's PATH to run as the user, in their
// home and in a session of its own. Ending ctx kills its process group.
func (u *User) Command(ctx context.Context, name string, args ...string) *Cmd {
	// env looks the program up on the host, with the user's PATH and rights.
	cmd := exec.CommandContext(ctx, "/usr/bin/env", append([]string{"--", name}, args...)...)
	cmd.Err = errBare
	cmd.Dir, cmd.Env = u.Home, slices.Clone(u.Env)
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Setsid:     true,
		Credential: &syscall.Credential{Uid: u.UID, Gid: u.GID, Groups: u.Groups},
	}
	cmd.WaitDelay = 30 * time.Second
	c := &Cmd{Cmd: cmd, host: u.Host}
	cmd.Cancel = func() error { return c.SignalGroup(syscall.SIGKILL) }
	c.wait = sync.OnceValue(func() error {
		err := cmd.Wait()
		c.host.mu.Lock()
		defer c.host.mu.Unlock()
		delete(c.host.running, c)
		return err
	})
	return c
}

// Run runs a program as the user and returns its standard output. An error
// carries the command line and its standard error.
func (u *User) Run(ctx context.Context, name string, args ...string) (string, error) {
	var stdout, stderr bytes.Buffer
	c := u.Command(ctx, name, args...)
	c.Stdout, c.Stderr = &stdout, &stderr
	if err := c.Run(); err != nil {
		return stdout.String(), fmt.Errorf("%s@%s$ %s %s: %w\n%s", u.Name, u.Host.Name, name, strings.Join(args, " "), err, &stderr)
	}
	return stdout.String(), nil
}

// Start starts the command on its host.
func (c *Cmd) Start() error {
	c.host.mu.Lock()
	defer c.host.mu.Unlock()
	c.Err = nil
	if err := c.host.init.enter(hostNamespaces, c.Cmd.Start); err != nil {
		return err
	}
	c.host.running[c] = true
	return nil
}

// Wait waits for the command to end. It may be called more than once.
func (c *Cmd) Wait() error { return c.wait() }

// Run starts the command and waits for it.
func (c *Cmd) Run() error {
	if err := c.Start(); err != nil {
		return err
	}
	return c.Wait()
}

// Output runs the command and returns its standard output.
func (c *Cmd) Output() ([]byte, error) {
	var out bytes.Buffer
	c.Stdout = &out
	err := c.Run()
	return out.Bytes(), err
}

// CombinedOutput runs the command and returns its standard output and error.
func (c *Cmd) CombinedOutput() ([]byte, error) {
	var out bytes.Buffer
	c.Stdout, c.Stderr = &out, &out
	err := c.Run()
	return out.Bytes(), err
}

// SignalGroup signals the command's process group, as a terminal does on Ctrl-C.
func (c *Cmd) SignalGroup(sig syscall.Signal) error { return syscall.Kill(-c.Process.Pid, sig) }

func (h *Host) commands() []*Cmd {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Collect(maps.Keys(h.running))
}
