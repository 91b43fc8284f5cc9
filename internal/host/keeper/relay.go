package keeper

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"

	"kelp/internal/contract/nodefs"
	"kelp/internal/host/sandbox"
	"kelp/internal/sys/unixsock"
)

// booted returns the node once its init runs.
func (k *keeper) booted() (*sandbox.Sandbox, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if len(k.inside) == 0 {
		return nil, errors.New("the node is still starting")
	}
	return k.box, nil
}

// dialShell connects to the node's shell server.
func (k *keeper) dialShell(ctx context.Context) (*net.UnixConn, error) {
	box, err := k.booted()
	if err != nil {
		return nil, err
	}
	node, err := box.Dial(ctx)
	if err != nil {
		return nil, fmt.Errorf("reach the node: %w", err)
	}
	return node, nil
}

func (k *keeper) relayShell(conn *net.UnixConn) error {
	node, err := k.dialShell(context.Background())
	if err != nil {
		return err
	}
	return relay(conn, node, reply{})
}

func (k *keeper) relayConnect(conn *net.UnixConn) error {
	box, err := k.booted()
	if err != nil {
		return err
	}
	node, err := unixsock.Dial(context.Background(), box.Sockets, nodefs.ConnectSocketName)
	if err != nil {
		return errors.New("the node's network is not ready; kelp status says why")
	}
	return relay(conn, node, reply{NodePID: box.PID()})
}

// relay sends a client its reply, and then joins it to a server in the node.
func relay(conn, node *net.UnixConn, first reply) error {
	defer node.Close()
	if err := replyFormat.Write(conn, first); err != nil {
		return err
	}
	// The copy to the node is stuck while its command reads no input.
	defer unixsock.OnHangup(conn, func() { node.Close() })()
	// Copying passes on bytes alone, and drops any descriptor that the node sends.
	go func() {
		_, _ = io.Copy(node, conn)
		_ = node.CloseWrite()
	}()
	_, _ = io.Copy(conn, node)
	return nil
}
