package daemons

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/component"
	"kelp/internal/node/component/client"
	"kelp/internal/node/daemons/failover"
	"kelp/internal/sys/ready"
)

// relayAPI is awaitAPI for a worker, which reaches the API through a relay among its parts.
func relayAPI(ctx context.Context, n *plan.Node, api kubernetes.Interface, supervisor *ready.Pipe, parts *component.Parts, factory informers.SharedInformerFactory) error {
	if len(n.Servers) == 0 {
		return errors.New("no control-plane node is known; run kelp join with a new token")
	}
	relay := &failover.Relay{Check: client.Readiness(nodefs.NodeAddons)}
	relay.SetServers(serverOrder(n, n.Servers))
	listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", nodefs.APIPort))
	if err != nil {
		return err
	}
	parts.Go("API relay", func(ctx context.Context) error { return relay.Serve(ctx, listener) })
	if err := awaitAPI(ctx, n, api, supervisor); err != nil {
		return err
	}
	// Only now: an informer that found no API would back off.
	parts.Go("API relay", func(ctx context.Context) error { return followServers(ctx, n, factory, relay) })
	return nil
}

// followServers keeps the relay's servers equal to the control-plane nodes, until ctx ends.
func followServers(ctx context.Context, n *plan.Node, factory informers.SharedInformerFactory, relay *failover.Relay) error {
	nodes := factory.Core().V1().Nodes()
	informer := nodes.Informer()
	factory.Start(ctx.Done())
	cache.WaitForCacheSync(ctx.Done(), informer.HasSynced)
	update := func(any) {
		all, _ := nodes.Lister().List(labels.Everything())
		var indexes []int
		for _, node := range all {
			if m, ok := member.FromNode(node.Name, node.Annotations); ok && m.ControlPlane() {
				indexes = append(indexes, m.Index)
			}
		}
		relay.SetServers(serverOrder(n, indexes))
	}
	if _, err := informer.AddEventHandler(client.OnControlPlanes(update)); err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}

// serverOrder spreads the workers over the servers with these indexes.
func serverOrder(n *plan.Node, indexes []int) (servers []netip.AddrPort) {
	indexes = slices.Sorted(slices.Values(indexes))
	for i := range indexes {
		servers = append(servers, netip.AddrPortFrom(n.Addresses.IPv4.Node(indexes[(i+n.Index)%len(indexes)]), nodefs.APIPort))
	}
	return servers
}
