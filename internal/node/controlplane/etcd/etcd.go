// Package etcd runs a node's member of etcd in this process. It checks the stored
// data before a start, and keeps the members equal to the control-plane nodes.
package etcd

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"time"

	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/wal"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/component/client"
	"kelp/internal/node/controlplane/etcdcheck"
	"kelp/internal/node/controlplane/etcdspace"
	"kelp/internal/sys/health"
)

// etcd's clients use a path socket, which no pod's network reaches. So do its
// peers, until there can be any.
var (
	clientURL    = url.URL{Scheme: "unix", Path: nodefs.EtcdSocket}
	localPeerURL = url.URL{Scheme: "unix", Path: nodefs.Run + "/etcd-peers.sock"}
)

// etcd reserves two files of its log at a time, by default of 64 MB each, which
// would be nearly all of an empty cluster's folder. It offers no setting for that.
func init() { wal.SegmentSizeBytes = 8_000_000 }

// Endpoint is where a client in the node reaches etcd.
func Endpoint() string { return clientURL.String() }

// A Member is this node's etcd. Its other methods may be called once Start has succeeded.
type Member struct {
	plan    *plan.Node
	running *embed.Etcd
}

// New returns a member that has not started.
func New(n *plan.Node) *Member { return &Member{plan: n} }

func newConfig(n *plan.Node) *embed.Config {
	c := embed.NewConfig()
	c.Name = "kelp"
	c.Dir = nodefs.Etcd
	c.ListenClientUrls, c.AdvertiseClientUrls = []url.URL{clientURL}, []url.URL{clientURL}
	// For peers, etcd binds to the URL's host alone. With none it would get an
	// abstract socket, on which every hostNetwork pod could speak as a peer.
	c.ListenPeerUrls, c.AdvertisePeerUrls = []url.URL{{Scheme: "unix", Host: localPeerURL.Path}}, []url.URL{localPeerURL}
	c.InitialCluster = c.InitialClusterFromName(c.Name)
	c.EnableGRPCGateway = false
	c.LogLevel = "warn"
	c.LogFormat = "console"
	// The API server's watch cache relies on this, as under kubeadm.
	c.WatchProgressNotifyInterval = 5 * time.Second
	if n.Shared() {
		share(c, n)
	} else {
		// By default, the last 5000 writes stay in memory for members that lag.
		c.SnapshotCatchUpEntries = 100
	}
	return c
}

// Start returns once the member serves.
func (m *Member) Start(ctx context.Context, startup *client.Startup) error {
	n, config := m.plan, newConfig(m.plan)
	if err := prepareData(config, n); err != nil {
		return err
	}
	space := etcdspace.New(config, n.Config.Etcd.QuotaBytes())
	var etcd *embed.Etcd
	var err error
	if n.Role.HasJoined() && !wal.Exist(datadir.ToWALDir(config.Dir)) {
		etcd, err = join(ctx, config, n, startup)
	} else {
		etcd, err = embed.StartEtcd(config)
	}
	if err != nil {
		return err
	}
	if err = awaitReady(ctx, etcd, startup); err == nil {
		err = endFirstStart(config.Dir)
	}
	if err == nil {
		err = errors.Join(markServed(), space.Start(ctx, etcd.Server))
	}
	if err != nil {
		etcd.Server.Stop()
		return err
	}
	startup.Pipe.AddCheck("etcd", space.Check)
	startup.Pipe.AddCheck("the disk of etcd", func(context.Context) health.Report { return checkFiles(n) })
	go space.Run(ctx)
	m.running = etcd
	return nil
}

// join starts a member that has no data yet.
func join(ctx context.Context, config *embed.Config, n *plan.Node, startup *client.Startup) (etcd *embed.Etcd, err error) {
	lost := false
	// The start fails if another node joins at that moment.
	err = startup.Await(ctx, "the cluster's etcd", func(context.Context) error {
		err := askMembers(config, n)
		if lost = errors.Is(err, errHadData); lost {
			return nil
		} else if err == nil {
			etcd, err = embed.StartEtcd(config)
		}
		return err
	})
	if lost {
		return nil, explainDamage(n, &etcdcheck.Damage{Path: datadir.ToMemberDir(config.Dir), Fault: "is missing"})
	}
	return etcd, err
}

func awaitReady(ctx context.Context, etcd *embed.Etcd, startup *client.Startup) error {
	if members := len(etcd.Server.Cluster().Members()); members > 1 {
		startup.Pipe.Waiting(fmt.Sprintf("etcd: more than half of the %d control-plane nodes must be up", members))
	} else {
		go electAtOnce(ctx, etcd.Server)
	}
	select {
	case <-etcd.Server.ReadyNotify():
	case <-etcd.Server.StopNotify():
		return errStopped
	case err := <-etcd.Err():
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
	return startup.Await(ctx, "etcd", func(context.Context) error {
		if etcd.Server.IsLearner() {
			return errors.New("this member is still catching up")
		}
		return nil
	})
}

// NeverWritten reports whether etcd is still at its first revision.
func (m *Member) NeverWritten() bool { return m.running.Server.KV().Rev() == 1 }

var errStopped = errors.New("the server stopped, as it does once its Node is deleted")

// Watch returns when ctx ends, or with the cause when the member does.
func (m *Member) Watch(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return nil
	case err := <-m.running.Err():
		return err
	case <-m.running.Server.StopNotify():
		return errStopped
	}
}

// Stop returns once the member has stopped.
func (m *Member) Stop() { m.running.Server.Stop() }
