package controlplane

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"time"

	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.etcd.io/etcd/server/v3/storage/wal"

	"kelp/internal/kube/backup"
	"kelp/internal/kube/client"
	"kelp/internal/layout"
	"kelp/internal/plan"
)

// etcd's clients use a path socket, which no pod's network reaches. So do its
// peers, until there can be any.
var (
	etcdClients = url.URL{Scheme: "unix", Path: layout.EtcdSocket}
	etcdPeers   = url.URL{Scheme: "unix", Path: layout.Run + "/etcd-peers.sock"}
)

func etcdConfig(n *plan.Node) *embed.Config {
	c := embed.NewConfig()
	c.Name = "kelp"
	c.Dir = layout.Etcd
	c.ListenClientUrls, c.AdvertiseClientUrls = []url.URL{etcdClients}, []url.URL{etcdClients}
	c.ListenPeerUrls, c.AdvertisePeerUrls = []url.URL{etcdPeers}, []url.URL{etcdPeers}
	c.InitialCluster = c.InitialClusterFromName(c.Name)
	c.EnableGRPCGateway = false
	c.LogLevel = "warn"
	c.LogFormat = "console"
	// The API server's watch cache relies on this, as under kubeadm.
	c.WatchProgressNotifyInterval = 5 * time.Second
	if n.Shared() {
		share(c, n)
	}
	return c
}

func startEtcd(ctx context.Context, n *plan.Node, startup *client.Startup) (*embed.Etcd, error) {
	if err := os.MkdirAll(layout.Etcd, 0o700); err != nil {
		return nil, err
	}
	config := etcdConfig(n)
	if err := backup.Seed(config); err != nil {
		return nil, err
	}
	if !n.WasUp {
		if err := beginBirth(config.Dir); err != nil {
			return nil, err
		}
	}
	var etcd *embed.Etcd
	var err error
	if n.Joined && !wal.Exist(datadir.ToWALDir(config.Dir)) {
		// The start fails if another node joins at that moment.
		err = startup.Await(ctx, "the cluster's etcd", func(context.Context) (err error) {
			if err = askMembers(config, n); err == nil {
				etcd, err = embed.StartEtcd(config)
			}
			return err
		})
	} else {
		etcd, err = embed.StartEtcd(config)
	}
	if err != nil {
		return nil, err
	}
	if err = awaitEtcd(ctx, etcd, startup); err == nil {
		err = endBirth(config.Dir)
	}
	if err != nil {
		etcd.Server.Stop()
		return nil, err
	}
	return etcd, nil
}

func awaitEtcd(ctx context.Context, etcd *embed.Etcd, startup *client.Startup) error {
	if members := len(etcd.Server.Cluster().Members()); members > 1 {
		startup.Pipe.Waiting(fmt.Sprintf("etcd: more than half of the %d control-plane nodes must be up", members))
	} else {
		go electAtOnce(ctx, etcd.Server)
	}
	select {
	case <-etcd.Server.ReadyNotify():
	case <-etcd.Server.StopNotify():
		return errEtcdStopped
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

// neverWritten reports whether etcd is still at its first revision.
func neverWritten(s *etcdserver.EtcdServer) bool { return s.KV().Rev() == 1 }

var errEtcdStopped = errors.New("the server stopped, as it does once its Node is deleted")

func watchEtcd(ctx context.Context, etcd *embed.Etcd) error {
	select {
	case <-ctx.Done():
		return nil
	case err := <-etcd.Err():
		return err
	case <-etcd.Server.StopNotify():
		return errEtcdStopped
	}
}
