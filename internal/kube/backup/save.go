// Package backup is the node's side of kelp snapshot: it reads a running
// cluster, and turns a restored node's objects into a new etcd.
package backup

import (
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"kelp/internal/layout"
	"kelp/internal/lockfile"
	"kelp/internal/plan"
	"kelp/internal/runtime/podusers"
	"kelp/internal/snapshot"
)

// Save writes the node's part of a snapshot.
func Save(ctx context.Context, n *plan.Node, w io.Writer, volumes bool) error {
	etcd, err := connect(ctx)
	if err != nil {
		return err
	}
	defer etcd.Close()
	out := bufio.NewWriterSize(w, 64<<10)
	p := snapshot.NewPacker(out, layout.Var)
	if err := p.Keys(); err != nil {
		return err
	}
	if err := saveObjects(ctx, n, etcd, p); err != nil {
		return fmt.Errorf("read etcd: %w", err)
	}
	if volumes {
		err = saveVolumes(ctx, p)
	} else {
		err = p.EmptyClaims()
	}
	if err != nil {
		return fmt.Errorf("read the volumes: %w", err)
	}
	return errors.Join(p.Close(), out.Flush())
}

func connect(ctx context.Context) (*clientv3.Client, error) {
	return clientv3.New(clientv3.Config{Context: ctx, Endpoints: []string{"unix://" + layout.EtcdSocket}, Logger: zap.NewNop()})
}

// nodeKeys starts the key of each Node.
const nodeKeys = "/registry/minions/"

// answerTime is how long etcd may take over a small read.
const answerTime = 30 * time.Second

func otherNodes(ctx context.Context, n *plan.Node, etcd *clientv3.Client, options ...clientv3.OpOption) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, answerTime)
	defer cancel()
	found, err := etcd.Get(ctx, nodeKeys, append(options, clientv3.WithPrefix(), clientv3.WithKeysOnly())...)
	if err != nil {
		return nil, err
	}
	var names []string
	for _, kv := range found.Kvs {
		if name := strings.TrimPrefix(string(kv.Key), nodeKeys); name != n.Name {
			names = append(names, name)
		}
	}
	return names, nil
}

func saveObjects(ctx context.Context, n *plan.Node, etcd *clientv3.Client, p *snapshot.Packer) (err error) {
	// This read also makes the member catch up with all acknowledged writes.
	if p.Report.OtherNodes, err = otherNodes(ctx, n, etcd); err != nil {
		// A cluster that has lost its quorum needs a snapshot most.
		if p.Report.OtherNodes, err = otherNodes(ctx, n, etcd, clientv3.WithSerializable()); err != nil {
			return fmt.Errorf("it does not answer (%w); see kelp status", err)
		}
		p.Report.Warnings = append(p.Report.Warnings, "etcd had no quorum, so the last writes may be missing")
	}
	// The client's own call drops the size, which an archive needs first.
	stream, err := etcdserverpb.NewMaintenanceClient(etcd.ActiveConnection()).Snapshot(ctx, &etcdserverpb.SnapshotRequest{})
	if err != nil {
		return err
	}
	piece, err := stream.Recv()
	if err != nil {
		return err
	}
	w, err := p.Objects(int64(len(piece.Blob)) + int64(piece.RemainingBytes) + sha256.Size)
	for err == nil {
		if _, err = w.Write(piece.Blob); err == nil {
			piece, err = stream.Recv()
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func saveVolumes(ctx context.Context, p *snapshot.Packer) error {
	// Another save would let the containers go on too soon.
	lock, err := lockfile.Wait(ctx, layout.Run+"/snapshot.lock", lockfile.Exclusive)
	if err != nil {
		return err
	}
	defer lock.Close()
	resume, err := pauseWriters(ctx)
	if err != nil {
		return fmt.Errorf("pause their containers: %w", err)
	}
	defer resume()
	since := time.Now()
	shifted, err := podusers.ShiftedVolumes()
	if err != nil {
		return err
	}
	return p.Volumes(shifted, since)
}
