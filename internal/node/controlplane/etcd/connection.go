package etcd

import (
	"errors"
	"fmt"
	"sync"
	_ "unsafe" // go:linkname needs it

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/feature"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	_ "k8s.io/apiserver/pkg/storage/storagebackend/factory" // It has newClient.
)

// newClient makes each of the API server's clients of etcd.
//
//go:linkname newClient k8s.io/apiserver/pkg/storage/storagebackend/factory.newETCD3Client
var newClient func(storagebackend.TransportConfig) (*kubernetes.Client, error)

// ShareConnection has the API server use one connection to etcd. Upstream opens one
// for each resource, some seventy in a new cluster, and each has its own buffers and
// goroutines at both ends. Call it once, before the API server is made.
func ShareConnection() error {
	dial := newClient
	if dial == nil {
		return errors.New("cannot find how the API server connects to etcd")
	}
	var mu sync.Mutex
	connected := map[string]*clientv3.Client{}
	newClient = func(c storagebackend.TransportConfig) (*kubernetes.Client, error) {
		mu.Lock()
		defer mu.Unlock()
		key := fmt.Sprint(c)
		if connected[key] == nil {
			client, err := dial(c)
			if err != nil {
				return nil, err
			}
			// A store would check this at its client's endpoints, and a borrower lists none.
			feature.DefaultFeatureSupportChecker.CheckClient(client.Ctx(), client, storage.RequestWatchProgress)
			connected[key] = client.Client
		}
		return borrow(connected[key]), nil
	}
	return nil
}

// borrow returns a client that uses the owner's connection, and leaves it open when it
// is closed. It has its own stream of watches, since a request for progress is
// answered to every watch of a stream.
func borrow(owner *clientv3.Client) *kubernetes.Client {
	c := &kubernetes.Client{Client: clientv3.NewCtxClient(owner.Ctx(), clientv3.WithZapLogger(owner.GetLogger()))}
	c.Kubernetes = c
	c.KV, c.Cluster, c.Auth, c.Maintenance = owner.KV, owner.Cluster, owner.Auth, owner.Maintenance
	c.Watcher, c.Lease = clientv3.NewWatcher(owner), clientv3.NewLease(owner)
	return c
}
