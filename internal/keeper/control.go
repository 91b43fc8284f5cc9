package keeper

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"kelp/internal/state"
	"kelp/internal/unixsock"
)

// A connection to the control socket carries one request, as JSON, and its
// replies. A newer kelp must be able to stop an older keeper, so operations are
// only ever added.
type request struct {
	Op          string `json:"op"`
	Path        string `json:"path,omitempty"`
	KeepContext bool   `json:"keepContext,omitempty"`
}

type reply struct {
	Error  string  `json:"error,omitempty"`
	Status *Status `json:"status,omitempty"`
}

const (
	opStatus = "status"
	// opWatch replies at each change.
	opWatch = "watch"
	opStop  = "stop"
	opKill  = "kill"
	// opKubeconfig adds the cluster to the kubeconfig at Path.
	opKubeconfig = "kubeconfig"
	// opShell joins the connection, after the reply, to the node's shell server.
	opShell = "shell"
)

func (k *keeper) serveControl() error {
	dir, err := os.Open(string(k.launch.Cluster.Node()))
	if err != nil {
		return err
	}
	defer dir.Close()
	listener, err := unixsock.Listen(dir, state.ControlSocket)
	if err != nil {
		return err
	}
	go func() {
		for {
			conn, err := listener.AcceptUnix()
			if err != nil {
				time.Sleep(100 * time.Millisecond) // Out of descriptors.
				continue
			}
			go func() {
				defer conn.Close()
				if err := k.answer(conn); err != nil {
					_ = json.NewEncoder(conn).Encode(reply{Error: err.Error()})
				}
			}()
		}
	}()
	return nil
}

func (k *keeper) answer(conn *net.UnixConn) error {
	// The folder's mode keeps others out too, where the file system honours it.
	if peer, err := unixsock.Peer(conn); err != nil || peer.Uid != 0 {
		return errors.New("only the cluster's owner may control it")
	}
	var req request
	if err := json.NewDecoder(io.LimitReader(conn, 64<<10)).Decode(&req); err != nil {
		return err
	}
	replies := json.NewEncoder(conn)
	switch req.Op {
	case opStatus:
		return replies.Encode(reply{Status: new(k.fullStatus())})
	case opWatch:
		return k.watch(conn, replies)
	case opStop:
		defer k.end(errStop)
	case opKill:
		defer k.end(errKill)
	case opKubeconfig:
		if err := k.addKubeconfig(context.Background(), req.Path, !req.KeepContext); err != nil {
			return err
		}
	case opShell:
		return k.relayShell(conn, replies)
	default:
		return fmt.Errorf("the running cluster is from an older kelp and cannot do %q; run kelp down and kelp up", req.Op)
	}
	return replies.Encode(reply{})
}

func (k *keeper) watch(conn net.Conn, replies *json.Encoder) error {
	left := make(chan struct{})
	go func() {
		defer close(left)
		_, _ = io.Copy(io.Discard, conn)
	}()
	for {
		status, changed := k.snapshot()
		if err := replies.Encode(reply{Status: &status}); err != nil {
			return err
		}
		select {
		case <-changed:
		case <-left:
			return nil
		}
	}
}

func (k *keeper) relayShell(conn *net.UnixConn, replies *json.Encoder) error {
	k.mu.Lock()
	box, booted := k.box, len(k.inside) > 0
	k.mu.Unlock()
	if !booted {
		return errors.New("the node is still starting")
	}
	node, err := box.Dial(context.Background())
	if err != nil {
		return fmt.Errorf("reach the node: %w", err)
	}
	defer node.Close()
	if err := replies.Encode(reply{}); err != nil {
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
