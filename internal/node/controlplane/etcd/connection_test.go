package etcd

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/server/v3/embed"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/apiserver/pkg/server/egressselector"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/feature"
	"k8s.io/apiserver/pkg/storage/storagebackend"
	"k8s.io/apiserver/pkg/storage/storagebackend/factory"
	"k8s.io/client-go/kubernetes/scheme"

	"kelp/internal/node/component/client"
)

func TestUpstreamsStoresShareAConnection(t *testing.T) {
	c := loneConfig(t)
	running, err := embed.StartEtcd(c)
	check(t, err)
	defer running.Close()
	check(t, awaitReady(t.Context(), running, &client.Startup{}))
	upstreams := newClient
	defer func() { newClient = upstreams }()
	check(t, ShareConnection())

	var dials atomic.Int32
	config := storagebackend.NewDefaultConfig("/registry", runtime.NewCodec(scheme.Codecs.LegacyCodec(corev1.SchemeGroupVersion), scheme.Codecs.UniversalDeserializer()))
	config.Transport.ServerList = []string{"unix:clients"}
	config.Transport.EgressLookup = func(egressselector.NetworkContext) (utilnet.DialFunc, error) {
		return func(context.Context, string, string) (net.Conn, error) {
			dials.Add(1)
			return net.Dial("unix", "clients")
		}, nil
	}
	open := func() (storage.Interface, factory.DestroyFunc) {
		store, destroy, err := factory.Create(*config.ForResource(corev1.Resource("pods")),
			func() runtime.Object { return &corev1.Pod{} }, func() runtime.Object { return &corev1.PodList{} }, "/pods")
		check(t, err)
		return store, destroy
	}
	_, destroy := open()
	// Without this, every consistent list would be read from etcd.
	if err := wait.PollUntilContextTimeout(t.Context(), 10*time.Millisecond, time.Minute, true, func(context.Context) (bool, error) {
		return feature.DefaultFeatureSupportChecker.Supports(storage.RequestWatchProgress), nil
	}); err != nil {
		t.Fatalf("the API server does not learn that etcd reports progress: %v", err)
	}
	before := dials.Load()
	store, destroyLast := open()
	defer destroyLast()
	changes, err := store.Watch(t.Context(), "/pods/", storage.ListOptions{ResourceVersion: "1", Recursive: true, Predicate: storage.Everything})
	check(t, err)
	defer changes.Stop()

	destroy()
	const ttl = 60 // This needs a lease.
	check(t, store.Create(t.Context(), "/pods/a", &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "a"}}, nil, ttl))
	if event := <-changes.ResultChan(); event.Type != watch.Added {
		t.Errorf("after another store's end, a watch gets %+v", event)
	}
	if before == 0 || dials.Load() != before {
		t.Errorf("%d connections became %d with a second store; re-examine connection.go", before, dials.Load())
	}
}
