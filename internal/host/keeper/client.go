package keeper

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"kelp/internal/host/state"
	"kelp/internal/sys/unixsock"
)

// ErrAbsent means that no keeper listens, or that it ended in mid-answer.
var ErrAbsent = errors.New("no keeper is running")

// Client talks to the keeper of a node.
type Client struct{ Node state.Node }

// call sends req and passes the replies to each, until that returns false. On
// success the caller closes the connection.
func (c Client) call(ctx context.Context, req request, each func(reply) (more bool)) (net.Conn, error) {
	dir, err := os.Open(string(c.Node))
	if err != nil {
		return nil, ErrAbsent
	}
	defer dir.Close()
	conn, err := unixsock.Dial(ctx, dir, state.ControlSocket)
	if err != nil {
		return nil, absent(ctx, err)
	}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	// No newline follows, so the keeper leaves nothing unread before a shell's bytes.
	message, _ := requestFormat.Marshal(req)
	_, err = conn.Write(message)
	for replies := replyFormat.NewReader(conn); err == nil; {
		var r reply
		switch r, err = replies.Read(); {
		case err != nil:
		case r.Error != "":
			conn.Close()
			return nil, errors.New(r.Error)
		case !each(r):
			return conn, nil
		}
	}
	conn.Close()
	return nil, absent(ctx, err)
}

func absent(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return fmt.Errorf("%w (%w)", ErrAbsent, err)
}

func (c Client) do(ctx context.Context, req request, each func(reply) bool) error {
	conn, err := c.call(ctx, req, each)
	if err == nil {
		conn.Close()
	}
	return err
}

func once(reply) bool { return false }

// Status asks for the node's status.
func (c Client) Status(ctx context.Context) (Status, error) {
	var s Status
	err := c.do(ctx, request{Op: opStatus}, func(r reply) bool { s = *r.Status; return false })
	return s, err
}

// Health is Status, and has each part asked how it is. It fails if the keeper
// itself does not answer in a short time.
func (c Client) Health(ctx context.Context) (Status, error) {
	limit := partTime + 3*time.Second
	silent := fmt.Errorf("%s does not answer within %s; kelp down ends it", processName(Keeper), limit)
	if h := readHolder(c.Node); OtherHost(c.Node) == "" && suspended(h.PID) {
		limit, silent = time.Second, errSuspended(Keeper, h.PID)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, limit, silent)
	defer cancel()
	var s Status
	err := c.do(ctx, request{Op: opStatus, Health: true}, func(r reply) bool { s = *r.Status; return false })
	return s, err
}

// AwaitRunning passes each status to seen, and returns the first that is Running.
func (c Client) AwaitRunning(ctx context.Context, seen func(Status)) (Status, error) {
	var s Status
	err := c.do(ctx, request{Op: opWatch}, func(r reply) bool {
		s = *r.Status
		seen(s)
		return s.State != Running
	})
	return s, err
}

// Stop asks the keeper to stop the node cleanly. Its lock is free once it has.
func (c Client) Stop(ctx context.Context) error { return c.do(ctx, request{Op: opStop}, once) }

// StopNow is Stop with no time for the pods.
func (c Client) StopNow(ctx context.Context) error { return c.do(ctx, request{Op: opKill}, once) }

// AddKubeconfig adds the cluster to the kubeconfig at the absolute path, and
// keeps it fresh there.
func (c Client) AddKubeconfig(ctx context.Context, path string, keepContext bool) error {
	return c.do(ctx, request{Op: opKubeconfig, Path: path, KeepContext: keepContext}, once)
}

// Shell returns a connection for shell.Run.
func (c Client) Shell(ctx context.Context) (net.Conn, error) {
	return c.call(ctx, request{Op: opShell}, once)
}

// Connect returns a connection for connect.Call, and a process in the node's network namespace.
func (c Client) Connect(ctx context.Context) (_ net.Conn, nodePID int, _ error) {
	conn, err := c.call(ctx, request{Op: opConnect}, func(r reply) bool { nodePID = r.NodePID; return false })
	return conn, nodePID, err
}

// UnpackBuilder gives the node the builder's program.
func (c Client) UnpackBuilder(ctx context.Context) error {
	return c.do(ctx, request{Op: opBuilder}, once)
}
