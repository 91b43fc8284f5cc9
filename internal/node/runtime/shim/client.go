package shim

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"time"

	"kelp/internal/sys/wire"
)

// Container describes a container whose bundle is ready, with its root mounted.
type Container struct {
	ID, Bundle string
	Stdio      Stdio
	// Pause is set for a pod's pause container. Its program is kelp's and need not wait
	// for anything, so one run of the runtime both creates and starts it.
	Pause bool
	// IOUID and IOGID own the pipes of its processes.
	IOUID, IOGID int
	// MaxProcesses is the RLIMIT_NPROC of the commands that are run in it.
	MaxProcesses uint64
	// PIDMax, if set, is the kernel.pid_max of its PID namespace.
	PIDMax uint64
	// These say which of its system calls the shim takes over.
	SingleID, DirectSockets, CgroupType bool
	// Cgroup is kept for containerd.
	Cgroup string
}

// Stdio names containerd's FIFOs for a process. A stream that it does not have is empty.
type Stdio struct {
	Stdin, Stdout, Stderr string
	Terminal              bool
}

// Target is a container's first process or, with Exec, a command that runs in it.
type Target struct{ Container, Exec string }

// Exit is how a process ended. After a signal, Status is 128 and its number.
type Exit struct {
	Status int
	Time   time.Time
}

// Created is a container that a shim has.
type Created struct {
	Container
	PID     int
	Started bool
	Exit    *Exit
}

type op string

const (
	opCreate   op = "create"
	opStart    op = "start"
	opExec     op = "exec"
	opWait     op = "wait"
	opSignal   op = "signal"
	opResize   op = "resize"
	opCloseIn  op = "closeStdin"
	opPIDs     op = "pids"
	opDelete   op = "delete"
	opList     op = "list"
	opShutdown op = "shutdown"
)

type request struct {
	Op     op
	Target Target
	// Timeout is how long the runtime may take.
	Timeout       time.Duration   `json:",omitempty"`
	Create        *Container      `json:",omitempty"`
	Stdio         *Stdio          `json:",omitempty"`
	Process       json.RawMessage `json:",omitempty"`
	Signal        int             `json:",omitempty"`
	All           bool            `json:",omitempty"`
	Width, Height uint16          `json:",omitempty"`

	// callerGone is closed if the containerd that asked has died.
	callerGone <-chan struct{}
}

type reply struct {
	Error      string    `json:",omitempty"`
	Ended      bool      `json:",omitempty"`
	PID        int       `json:",omitempty"`
	PIDs       []int     `json:",omitempty"`
	Exit       Exit      `json:",omitzero"`
	Containers []Created `json:",omitempty"`
}

// A request can hold a command's environment, and is bounded as CRI's messages are.
var call = wire.Call[request, reply]{Request: wire.Format[request]{MaxBytes: 16 << 20}, Reply: wire.Format[reply]{MaxBytes: 16 << 20}}

var (
	// ErrNoAnswer means that the shim has died, or did not answer in time.
	ErrNoAnswer = errors.New("the pod's shim does not answer")
	// ErrEnded means that the process has ended, or was deleted.
	ErrEnded = errors.New("process already finished")
)

const (
	// runtimeTimeout is the most that one run of the runtime may take.
	runtimeTimeout = 5 * time.Minute
	// answerGrace is how long the shim has to answer once the runtime's time is up.
	answerGrace = 30 * time.Second
)

// Client is the path of a shim's socket.
type Client string

func (c Client) do(ctx context.Context, r request) (answer reply, _ error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", string(c))
	if err == nil {
		answer, err = call.Do(ctx, conn, r)
	}
	switch {
	case err != nil:
		return answer, fmt.Errorf("%w: %w", ErrNoAnswer, err)
	case answer.Ended:
		return answer, ErrEnded
	case answer.Error != "":
		return answer, errors.New(answer.Error)
	}
	return answer, nil
}

// run is do for a request that runs the runtime. It passes on the deadline of ctx and
// waits for the outcome, since a caller that left early would not know what now exists.
func (c Client) run(ctx context.Context, r request) (int, error) {
	r.Timeout = runtimeTimeout
	if deadline, ok := ctx.Deadline(); ok {
		r.Timeout = min(r.Timeout, time.Until(deadline))
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), r.Timeout+answerGrace)
	defer cancel()
	answer, err := c.do(ctx, r)
	return answer.PID, err
}

func (c Client) tell(ctx context.Context, r request) error {
	_, err := c.do(ctx, r)
	return err
}

// Create makes a container, and returns the PID of its first process, which waits for Start.
func (c Client) Create(ctx context.Context, container Container) (int, error) {
	return c.run(ctx, request{Op: opCreate, Create: &container})
}

// Start lets a container run its program.
func (c Client) Start(ctx context.Context, container string) error {
	_, err := c.run(ctx, request{Op: opStart, Target: Target{Container: container}})
	return err
}

// Exec starts a command, given as the JSON of an OCI process, and returns its PID.
func (c Client) Exec(ctx context.Context, t Target, process []byte, stdio Stdio) (int, error) {
	return c.run(ctx, request{Op: opExec, Target: t, Process: process, Stdio: &stdio})
}

// Wait returns once the process has ended. A container's other processes have then
// ended too, and its output has been read.
func (c Client) Wait(ctx context.Context, t Target) (Exit, error) {
	answer, err := c.do(ctx, request{Op: opWait, Target: t})
	return answer.Exit, err
}

// Signal signals a process, or with all, every process of its container.
func (c Client) Signal(ctx context.Context, t Target, signal int, all bool) error {
	return c.tell(ctx, request{Op: opSignal, Target: t, Signal: signal, All: all})
}

// Resize sets the size of a process's terminal, if it has one.
func (c Client) Resize(ctx context.Context, t Target, width, height uint16) error {
	return c.tell(ctx, request{Op: opResize, Target: t, Width: width, Height: height})
}

// CloseStdin lets a process read the end of its input, once containerd has closed its FIFO too.
func (c Client) CloseStdin(ctx context.Context, t Target) error {
	return c.tell(ctx, request{Op: opCloseIn, Target: t})
}

// PIDs lists a container's processes.
func (c Client) PIDs(ctx context.Context, container string) ([]int, error) {
	answer, err := c.do(ctx, request{Op: opPIDs, Target: Target{Container: container}})
	return answer.PIDs, err
}

// Delete passes on the rest of a process's output, and forgets the process. A container is killed first.
func (c Client) Delete(ctx context.Context, t Target) error {
	if err := c.tell(ctx, request{Op: opDelete, Target: t, Timeout: runtimeTimeout}); !errors.Is(err, ErrEnded) {
		return err
	}
	return nil
}

// List returns the shim's containers. One that is still being created for an earlier containerd will be undone.
func (c Client) List(ctx context.Context) ([]Created, error) {
	answer, err := c.do(ctx, request{Op: opList})
	return answer.Containers, err
}

// Shutdown ends the shim, and all that is left of its pod.
func (c Client) Shutdown(ctx context.Context) error {
	return c.tell(ctx, request{Op: opShutdown, Timeout: runtimeTimeout})
}
