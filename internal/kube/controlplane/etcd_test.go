package controlplane

import (
	"net/url"
	"testing"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/embed"

	"kelp/internal/kube/client"
	"kelp/internal/plan"
)

func TestEtcdIsNewUntilItsFirstWrite(t *testing.T) {
	t.Chdir(t.TempDir()) // A socket's path must be short.
	c := etcdConfig(&plan.Node{})
	c.Dir = "data"
	c.ListenClientUrls = []url.URL{{Scheme: "unix", Path: "clients"}}
	c.ListenPeerUrls = []url.URL{{Scheme: "unix", Path: "peers"}}
	for _, start := range []struct {
		what         string
		isNew, write bool
	}{
		{"the first start", true, false},
		{"a start after one that wrote nothing", true, true},
		{"a start after a write", false, false},
	} {
		t.Run(start.what, func(t *testing.T) {
			etcd, err := embed.StartEtcd(c)
			if err != nil {
				t.Fatal(err)
			}
			defer etcd.Close()
			if err := awaitEtcd(t.Context(), etcd, &client.Startup{}); err != nil {
				t.Fatal(err)
			}
			if got := neverWritten(etcd.Server); got != start.isNew {
				t.Errorf("neverWritten is %v", got)
			}
			if start.write {
				if _, err := etcd.Server.Put(t.Context(), &etcdserverpb.PutRequest{Key: []byte("key")}); err != nil {
					t.Fatal(err)
				}
			}
		})
	}
}
