package node

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/tools/cache"

	"kelp/internal/kube/client"
	"kelp/internal/kube/failover"
	"kelp/internal/layout"
	"kelp/internal/member"
	"kelp/internal/plan"
)

// relayAPI gives a worker its way to the API. Once that answers, the result keeps
// the list of servers current.
func relayAPI(ctx context.Context, n *plan.Node) (follow func(context.Context, informers.SharedInformerFactory) error, err error) {
	if len(n.Servers) == 0 {
		return nil, errors.New("no control-plane node is known; run kelp join with a new token")
	}
	relay := &failover.Relay{Check: client.Readiness(layout.NodeAddons)}
	relay.SetServers(serverOrder(n, n.Servers))
	listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", layout.APIPort))
	if err != nil {
		return nil, err
	}
	failed := make(chan error, 1)
	go func() { failed <- relay.Serve(ctx, listener) }()

	return func(ctx context.Context, factory informers.SharedInformerFactory) error {
		if err := followServers(ctx, n, factory, relay); err != nil {
			return err
		}
		return <-failed
	}, nil
}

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
	_, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: update, DeleteFunc: update})
	return err
}

// serverOrder spreads the workers over the servers with these indexes.
func serverOrder(n *plan.Node, indexes []int) (servers []netip.AddrPort) {
	indexes = slices.Sorted(slices.Values(indexes))
	for i := range indexes {
		servers = append(servers, netip.AddrPortFrom(n.Addresses.IPv4.Node(indexes[(i+n.Index)%len(indexes)]), layout.APIPort))
	}
	return servers
}
