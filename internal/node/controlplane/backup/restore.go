package backup

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	clientv3 "go.etcd.io/etcd/client/v3"
	etcdutl "go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/kubernetes/scheme"
	volumehelpers "k8s.io/component-helpers/storage/volume"

	"kelp/internal/contract/plan"
	"kelp/internal/contract/snapshot"
	"kelp/internal/node/addon/storage"
	"kelp/internal/node/controlplane/etcdcheck"
	"kelp/internal/sys/atomicfile"
)

// revisionBump puts the restored objects past any version that a client may
// have seen, so that it lists them again.
const revisionBump = 1_000_000_000

func pending() bool {
	_, err := os.Lstat(snapshot.Pending)
	return !errors.Is(err, fs.ErrNotExist)
}

// Seed makes the data of a restored node's etcd, as a cluster of one member. On
// any other node it does nothing. Call it before etcd starts, and Settle after.
func Seed(c *embed.Config) error {
	if !pending() {
		return nil
	}
	if _, err := os.Lstat(datadir.ToMemberDir(c.Dir)); err == nil {
		return nil
	}
	if err := etcdcheck.Database(snapshot.Pending); err != nil {
		return err
	}
	info, err := os.Stat(snapshot.Pending)
	if err != nil {
		return err
	}
	// A crash must not leave half a member.
	partial := c.Dir + "/partial"
	if err := os.RemoveAll(partial); err != nil {
		return err
	}
	var peers []string
	for _, u := range c.AdvertisePeerUrls {
		peers = append(peers, u.String())
	}
	if err := etcdutl.NewV3(zap.NewNop()).Restore(etcdutl.RestoreConfig{
		SnapshotPath: snapshot.Pending, OutputDataDir: partial,
		Name: c.Name, PeerURLs: peers, InitialCluster: c.InitialCluster, InitialClusterToken: c.InitialClusterToken,
		RevisionBump: revisionBump, MarkCompacted: true,
		// A database that the user has salvaged from a member has no hash after its pages.
		SkipHashCheck: info.Size()%512 == 0,
	}); err != nil {
		return fmt.Errorf("restore the snapshot's objects: %w", err)
	}
	// etcd has synced its files, but not all their folders.
	member := datadir.ToMemberDir(partial)
	if err := errors.Join(atomicfile.SyncDir(datadir.ToSnapDir(partial)), atomicfile.SyncDir(member), atomicfile.SyncDir(filepath.Dir(c.Dir))); err != nil {
		return err
	}
	if err := atomicfile.Rename(member, datadir.ToMemberDir(c.Dir)); err != nil {
		return err
	}
	return os.Remove(partial)
}

// Settle fits the objects of a restored etcd to their new cluster. It goes past the
// API server, whose webhooks cannot run yet.
func Settle(ctx context.Context, n *plan.Node) error {
	if !pending() {
		return nil
	}
	etcd, err := connect(ctx)
	if err != nil {
		return err
	}
	defer etcd.Close()
	if err := settleNodes(ctx, n, etcd); err != nil {
		return fmt.Errorf("prepare the snapshot's Nodes: %w", err)
	}
	if err := retainShared(ctx, etcd); err != nil {
		return fmt.Errorf("protect the snapshot's shared volumes: %w", err)
	}
	if err := endLogins(ctx, etcd); err != nil {
		return err
	}
	if err := os.Remove(snapshot.Pending); err != nil {
		return err
	}
	// If a power cut brought it back, the nodes that have joined since would go.
	return errors.Join(atomicfile.SyncDir(filepath.Dir(snapshot.Pending)), os.RemoveAll(snapshot.PendingNodes))
}

// retainShared keeps a restored cluster from deleting the folders of shared volumes. They
// are in no snapshot, and the cluster that was saved may still use them.
func retainShared(ctx context.Context, etcd *clientv3.Client) error {
	found, err := etcd.Get(ctx, "/registry/persistentvolumes/", clientv3.WithPrefix())
	if err != nil {
		return err
	}
	codec := protobuf.NewSerializer(scheme.Scheme, scheme.Scheme)
	for _, stored := range found.Kvs {
		var volume corev1.PersistentVolume
		if _, _, err := codec.Decode(stored.Value, nil, &volume); err != nil || volume.Annotations[volumehelpers.AnnDynamicallyProvisioned] != storage.SharedProvisioner {
			continue
		}
		volume.APIVersion, volume.Kind, volume.Spec.PersistentVolumeReclaimPolicy = "v1", "PersistentVolume", corev1.PersistentVolumeReclaimRetain
		value, err := runtime.Encode(codec, &volume)
		if err == nil {
			_, err = etcd.Put(ctx, string(stored.Key), string(value))
		}
		if err != nil {
			return err
		}
	}
	return nil
}
