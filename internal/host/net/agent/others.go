package agent

import (
	"context"
	"fmt"
	"os"
	"sync"
	"time"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/ports"
	"kelp/internal/host/state"
	"kelp/internal/sys/unixsock"
	"kelp/internal/sys/wire"
)

// The nodes that a user runs on one host share its ports. So each agent tells
// the others which it holds, on a socket in its node's folder.
const (
	portsSocket = "ports.sock"
	askTime     = time.Second
)

// holdings are the ports that one node has open on the host.
type holdings struct {
	Node    string `json:"node"`
	Cluster string `json:"cluster"`
	// Addresses tell clusters of the same name apart, since their IPv6 ranges are random.
	Addresses addrs.Plan   `json:"addresses"`
	Ports     []ports.Held `json:"ports"`
}

// The other agent may be of another release.
var holdingsFormat = wire.Format[holdings]{MaxBytes: 4 << 20}

// tellOthers answers the other agents until ctx ends.
func (a *agent) tellOthers(ctx context.Context, held func() []ports.Held) error {
	dir, err := os.Open(string(a.Folder.Node()))
	if err != nil {
		return err
	}
	defer dir.Close()
	listener, err := unixsock.Listen(dir, portsSocket)
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { listener.Close() })
	a.group.Go(func() error {
		for {
			conn, err := listener.AcceptUnix()
			if ctx.Err() != nil {
				return nil
			} else if err != nil {
				return err
			}
			// The owner is the root of this user namespace.
			if peer, err := unixsock.Peer(conn); err == nil && peer.Uid == 0 && conn.SetDeadline(time.Now().Add(askTime)) == nil {
				_ = holdingsFormat.Write(conn, holdings{a.Node, a.Cluster, a.Spec.Addresses, held()})
			}
			conn.Close()
		}
	})
	return nil
}

// askOthers leaves out the nodes that are stopped, or run on another host.
func (a *agent) askOthers(ctx context.Context) (all []holdings) {
	folders, _ := a.Folder.Home.Clusters()
	for _, folder := range folders {
		if folder == a.Folder {
			continue
		}
		if h, err := ask(ctx, folder.Node()); err == nil {
			all = append(all, h)
		}
	}
	return all
}

func ask(ctx context.Context, node state.Node) (h holdings, err error) {
	ctx, cancel := context.WithTimeout(ctx, askTime)
	defer cancel()
	dir, err := os.Open(string(node))
	if err != nil {
		return h, err
	}
	defer dir.Close()
	conn, err := unixsock.Dial(ctx, dir, portsSocket)
	if err != nil {
		return h, err
	}
	return holdingsFormat.Receive(ctx, conn)
}

func (a *agent) sameCluster(h holdings) bool {
	return h.Cluster == a.Cluster && h.Addresses == a.Spec.Addresses
}

// heldByOthers lists the other nodes' ports, with owners that name those nodes.
func (a *agent) heldByOthers(ctx context.Context) (all []ports.Held) {
	for _, h := range a.askOthers(ctx) {
		cluster := "your cluster " + h.Cluster
		if a.sameCluster(h) {
			cluster = "this cluster"
		}
		for _, held := range h.Ports {
			held.Owner = ports.Printable(fmt.Sprintf("the node %s of %s, which shares the host, for %s", h.Node, cluster, held.Owner))
			all = append(all, held)
		}
	}
	return all
}

// heldBySiblings lists the ports of the cluster's other nodes on this host.
func (a *agent) heldBySiblings(ctx context.Context) (held []ports.Held) {
	for _, h := range a.askOthers(ctx) {
		if a.sameCluster(h) {
			held = append(held, h.Ports...)
		}
	}
	return held
}

// watchSiblings runs followSiblings for as long as the settings need it.
func (a *agent) watchSiblings(ctx context.Context) {
	at := a.Settings.Config.Network.PublishAddress
	switch needed := a.Siblings && at.IsValid() && !at.IsLoopback(); {
	case needed && a.stopFollowing == nil:
		ctx, cancel := context.WithCancel(ctx)
		var following sync.WaitGroup
		following.Go(func() { a.followSiblings(ctx) })
		a.stopFollowing = func() {
			cancel()
			following.Wait()
		}
	case !needed && a.stopFollowing != nil:
		a.stopFollowing()
		a.stopFollowing = nil
		a.guard.publish(fromSiblings, nil)
	}
}

// followSiblings lets pods reach what the cluster's other nodes on this host publish.
func (a *agent) followSiblings(ctx context.Context) {
	for tick := time.Tick(retryEvery); ; {
		a.guard.publish(fromSiblings, a.heldBySiblings(ctx))
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
	}
}
