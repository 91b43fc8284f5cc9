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
	"os"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/pki"
	"kelp/internal/contract/plan"
	"kelp/internal/contract/snapshot"
	"kelp/internal/contract/snapshotpack"
	"kelp/internal/node/snapshotpart"
)

// Save writes what the nodes have of a snapshot. input has the snapshot.Request.
func Save(ctx context.Context, n *plan.Node, input io.Reader, w io.Writer) error {
	request, err := snapshot.RequestFormat.Read(input)
	if err != nil {
		return fmt.Errorf("read the request: %w", err)
	}
	etcd, err := connect(ctx)
	if err != nil {
		return err
	}
	defer etcd.Close()
	out := bufio.NewWriterSize(w, 64<<10)
	p := snapshotpack.NewPacker(out, nodefs.Var)
	others, listed, err := findOthers(ctx, n, request, &p.Report)
	if err != nil {
		return err
	}
	checkSameKeys, err := saveKeys(n, p)
	if err != nil {
		return err
	}
	// These come first, so that the objects and the volumes are close in time.
	if request.Saved, err = snapshotpart.Images(ctx, request, p); err != nil {
		return err
	}
	if err := saveObjects(ctx, n, etcd, p); err != nil {
		return fmt.Errorf("read etcd: %w", err)
	}
	if err := checkSameKeys(); err != nil {
		return err
	}
	if !listed {
		p.Report.Unanswered = p.Report.OtherNodes
	}
	if err := snapshotpart.Volumes(ctx, request.Parts, p); err != nil {
		return err
	}
	if err := saveOthers(ctx, others, request, p); err != nil {
		return err
	}
	return errors.Join(p.Close(), out.Flush())
}

// saveKeys refuses a damaged key, with which the snapshot could not be restored.
// checkSame fails if the keys have changed since, and so may not open the objects.
func saveKeys(n *plan.Node, p *snapshotpack.Packer) (checkSame func() error, _ error) {
	data, err := os.OpenRoot(nodefs.Var)
	if err != nil {
		return nil, err
	}
	defer data.Close()
	epoch := pki.OwnEpoch()
	if err := pki.CheckKeys(data, n); err != nil {
		return nil, err
	}
	return func() error {
		if pki.OwnEpoch() != epoch {
			return errors.New("kelp rotate changed the keys meanwhile; save again")
		}
		return nil
	}, p.Keys()
}

func connect(ctx context.Context) (*clientv3.Client, error) {
	return clientv3.New(clientv3.Config{Context: ctx, Endpoints: []string{"unix://" + nodefs.EtcdSocket}, Logger: zap.NewNop()})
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

func saveObjects(ctx context.Context, n *plan.Node, etcd *clientv3.Client, p *snapshotpack.Packer) (err error) {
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
