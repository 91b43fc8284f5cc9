package controlplane

import (
	"net/url"
	"path/filepath"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/embed"
)

// With timeouts of most of a minute, only electAtOnce can make the member lead.
func TestALoneEtcdLeadsAtOnce(t *testing.T) {
	dir := t.TempDir()
	socket := func(name string) []url.URL { return []url.URL{{Scheme: "unix", Path: filepath.Join(dir, name)}} }
	c := embed.NewConfig()
	c.Dir, c.LogLevel, c.UnsafeNoFsync, c.EnableGRPCGateway = filepath.Join(dir, "data"), "panic", true, false
	c.ListenClientUrls, c.AdvertiseClientUrls = socket("c"), socket("c")
	c.ListenPeerUrls, c.AdvertisePeerUrls = socket("p"), socket("p")
	c.InitialCluster = c.InitialClusterFromName(c.Name)
	c.TickMs, c.ElectionMs, c.InitialElectionTickAdvance = 5000, 50_000, false

	for range 4 {
		etcd, err := embed.StartEtcd(c)
		if err != nil {
			t.Fatal(err)
		}
		go electAtOnce(t.Context(), etcd.Server)
		select {
		case <-etcd.Server.ReadyNotify():
		case <-time.After(45 * time.Second):
			t.Fatal("the member waits out its election timeout")
		}
		// Enough for the next start to trim the log that it replays.
		for range 150 {
			if _, err := etcd.Server.Put(t.Context(), &pb.PutRequest{Key: []byte("key")}); err != nil {
				t.Fatal(err)
			}
		}
		etcd.Close()
	}
}
