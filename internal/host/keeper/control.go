package keeper

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"

	"kelp/internal/contract/member"
	"kelp/internal/sys/unixsock"
	"kelp/internal/sys/wire"
)

// A connection to the control socket carries one request and its replies.
// A newer kelp must be able to stop an older keeper, so operations are only ever
// added.
type request struct {
	Op          string `json:"op"`
	Path        string `json:"path,omitempty"`
	KeepContext bool   `json:"keepContext,omitempty"`
	// Health makes opStatus ask each part.
	Health bool `json:"health,omitempty"`
	// Member and Order are for opRotate.
	Member *member.Member `json:"member,omitempty"`
	Order  Order          `json:"order,omitzero"`
}

type reply struct {
	Error    string     `json:"error,omitempty"`
	Status   *Status    `json:"status,omitempty"`
	Drain    *Drain     `json:"drain,omitempty"`
	Settings *Settings  `json:"settings,omitempty"`
	Keys     *KeyStatus `json:"keys,omitempty"`
	// NodePID is a process in the node's network namespace, for opConnect.
	NodePID int `json:"nodePID,omitempty"`
}

var (
	requestFormat = wire.Format[request]{MaxBytes: 64 << 10}
	replyFormat   = wire.Format[reply]{MaxBytes: 256 << 20}
)

const (
	opStatus = "status"
	// opWatch replies at each change.
	opWatch = "watch"
	opStop  = "stop"
	opKill  = "kill"
	// opDrain and opCutShort are for Client.Drain and Client.CutShort.
	opDrain    = "drain"
	opCutShort = "cut-short"
	// opKubeconfig adds the cluster to the kubeconfig at Path.
	opKubeconfig = "kubeconfig"
	// opSettings begins the exchange of a SettingsEditor.
	opSettings = "settings"
	// opShell joins the connection, after the reply, to the node's shell server.
	opShell = "shell"
	// opConnect joins the connection, after the reply, to the node's server of package connect.
	opConnect = "connect"
	// opCatchUpRegistry is for Client.CatchUpRegistry.
	opCatchUpRegistry = "catch-up-registry"
	// opBuilder unpacks the builder.
	opBuilder = "builder"
	// opRotate is for Client.Rotate.
	opRotate = "rotate"
)

func (k *keeper) answerControl(conn *net.UnixConn) {
	if err := k.answer(conn); err != nil {
		_ = replyFormat.Write(conn, reply{Error: err.Error()})
	}
}

// isOwner reports whether a client is the user. The folder's mode keeps others out
// too, where the file system honours it.
func isOwner(conn *net.UnixConn) bool {
	peer, err := unixsock.Peer(conn)
	return err == nil && peer.Uid == 0
}

func (k *keeper) answer(conn *net.UnixConn) error {
	if !isOwner(conn) {
		return errors.New("only the cluster's owner may control it")
	}
	req, err := requestFormat.Read(conn)
	if err != nil {
		return err
	}
	var unmended error
	if req.Op != opKill {
		unmended = k.mend()
	}
	switch req.Op {
	case opStatus:
		return replyFormat.Write(conn, reply{Status: new(k.fullStatus(req.Health, unmended))})
	case opWatch:
		return k.watch(conn)
	case opStop:
		defer k.end(errStop)
	case opDrain:
		return k.reportDrain(conn)
	case opCutShort:
		k.stop.cutShort()
		defer k.end(errStop)
	case opKill:
		defer k.end(errKill)
	case opKubeconfig:
		if err := k.addKubeconfig(context.Background(), req.Path, !req.KeepContext); err != nil {
			return err
		}
	case opSettings:
		return k.serveEditor(conn)
	case opCatchUpRegistry:
		if err := k.catchUpRegistry(); err != nil {
			return err
		}
	case opBuilder:
		if err := k.mendPrograms(context.Background(), true); err != nil {
			return err
		}
	case opRotate:
		status, err := k.passOrder(req.Member, req.Order)
		if err != nil {
			return err
		}
		return replyFormat.Write(conn, reply{Keys: &status})
	case opShell:
		return k.relayShell(conn)
	case opConnect:
		return k.relayConnect(conn)
	default:
		return fmt.Errorf("the running cluster is from an older kelp and cannot do %q; run kelp down and kelp up", req.Op)
	}
	return replyFormat.Write(conn, reply{})
}

func (k *keeper) watch(conn net.Conn) error {
	left := make(chan struct{})
	go func() {
		defer close(left)
		_, _ = io.Copy(io.Discard, conn)
	}()
	for {
		status, changed := k.snapshot()
		if err := replyFormat.Write(conn, reply{Status: &status}); err != nil {
			return err
		}
		select {
		case <-changed:
		case <-left:
			return nil
		}
	}
}
