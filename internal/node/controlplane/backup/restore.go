package backup

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	etcdutl "go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.uber.org/zap"

	"kelp/internal/contract/plan"
	"kelp/internal/contract/snapshot"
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

// Settle removes the other nodes from a restored etcd; the controllers then
// clear up after them. It goes past the API server, whose webhooks cannot run yet.
func Settle(ctx context.Context, n *plan.Node) error {
	if !pending() {
		return nil
	}
	etcd, err := connect(ctx)
	if err != nil {
		return err
	}
	defer etcd.Close()
	others, err := otherNodes(ctx, n, etcd)
	for _, name := range others {
		if err == nil {
			_, err = etcd.Delete(ctx, nodeKeys+name)
		}
	}
	if err != nil {
		return fmt.Errorf("remove the snapshot's other nodes: %w", err)
	}
	if err := os.Remove(snapshot.Pending); err != nil {
		return err
	}
	// If a power cut brought it back, the nodes that have joined since would go.
	return atomicfile.SyncDir(filepath.Dir(snapshot.Pending))
}
