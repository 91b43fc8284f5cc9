package client

import (
	"context"
	"net/netip"
	"sync"

	"k8s.io/client-go/discovery"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"kelp/internal/contract/nodefs"
)

// Readiness returns a function that asks, as id, whether an API server is ready.
func Readiness(id nodefs.Identity) func(context.Context, netip.AddrPort) error {
	var mu sync.Mutex
	clients := map[netip.AddrPort]rest.Interface{}
	clientOf := func(server netip.AddrPort) (rest.Interface, error) {
		mu.Lock()
		defer mu.Unlock()
		if clients[server] == nil {
			config, err := clientcmd.NewDefaultClientConfig(kubeconfig(id), nil).ClientConfig()
			if err != nil {
				return nil, err
			}
			// With HTTP/1, a request that timed out leaves no dead connection behind.
			config.Host, config.NextProtos = "https://"+server.String(), []string{"http/1.1"}
			c, err := discovery.NewDiscoveryClientForConfig(config)
			if err != nil {
				return nil, err
			}
			clients[server] = c.RESTClient()
		}
		return clients[server], nil
	}
	return func(ctx context.Context, server netip.AddrPort) error {
		c, err := clientOf(server)
		if err != nil {
			return err
		}
		return c.Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error()
	}
}
