package controlplane

import (
	"context"
	"errors"
	"net/url"
	"os"
	"time"

	"go.etcd.io/etcd/server/v3/embed"

	"kelp/internal/kube/backup"
	"kelp/internal/layout"
)

// etcd listens on path sockets only, which no pod's network reaches.
var (
	etcdClients = url.URL{Scheme: "unix", Path: layout.Run + "/etcd.sock"}
	etcdPeers   = url.URL{Scheme: "unix", Path: layout.Run + "/etcd-peers.sock"}
)

func etcdConfig() *embed.Config {
	c := embed.NewConfig()
	c.Name = "kelp"
	c.Dir = layout.Etcd
	c.ListenClientUrls, c.AdvertiseClientUrls = []url.URL{etcdClients}, []url.URL{etcdClients}
	c.ListenPeerUrls, c.AdvertisePeerUrls = []url.URL{etcdPeers}, []url.URL{etcdPeers}
	c.InitialCluster = c.InitialClusterFromName(c.Name)
	c.EnableGRPCGateway = false
	c.LogLevel = "warn"
	c.LogFormat = "console"
	// A lone member still waits out an election timeout before it leads, by
	// default up to a second.
	c.TickMs, c.ElectionMs = 50, 250
	// The API server's watch cache relies on this, as under kubeadm.
	c.WatchProgressNotifyInterval = 5 * time.Second
	return c
}

func startEtcd(ctx context.Context) (*embed.Etcd, error) {
	if err := os.MkdirAll(layout.Etcd, 0o700); err != nil {
		return nil, err
	}
	config := etcdConfig()
	if err := backup.Seed(config); err != nil {
		return nil, err
	}
	etcd, err := embed.StartEtcd(config)
	if err != nil {
		return nil, err
	}
	select {
	case <-etcd.Server.ReadyNotify():
		return etcd, nil
	case err = <-etcd.Err():
	case <-ctx.Done():
		err = ctx.Err()
	}
	etcd.Server.Stop()
	return nil, err
}

func watchEtcd(ctx context.Context, etcd *embed.Etcd) error {
	select {
	case <-ctx.Done():
		return nil
	case err := <-etcd.Err():
		return err
	case <-etcd.Server.StopNotify():
		return errors.New("the server stopped")
	}
}
