package etcd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/client/pkg/v3/types"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver"
	etcdmembers "go.etcd.io/etcd/server/v3/etcdserver/api/membership"
	"go.uber.org/zap"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"

	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/component/client"
)

func peerURL(n *plan.Node, index int) url.URL {
	return url.URL{Scheme: "https", Host: netip.AddrPortFrom(n.Addresses.IPv4.Node(index), nodefs.EtcdPeerPort).String()}
}

// share lets the etcd of c have members on other hosts. They meet through the
// mesh, at addresses that never change.
func share(c *embed.Config, n *plan.Node) {
	if n.Role.HasJoined() {
		c.Name, c.ClusterState = fmt.Sprint("kelp-", n.Index), embed.ClusterStateFlagExisting
	}
	c.ListenPeerUrls = []url.URL{peerURL(n, n.Index)}
	c.AdvertisePeerUrls = c.ListenPeerUrls
	c.InitialCluster = c.InitialClusterFromName(c.Name)
	c.PeerTLSInfo = transport.TLSInfo{CertFile: nodefs.EtcdPeer.File(), KeyFile: nodefs.EtcdPeer.File(), TrustedCAFile: nodefs.EtcdCACert, ClientCertAuth: true}
	// Several hosts may join at once.
	c.MaxLearners = 8
}

// errHadData means that the others count on a log which this member has lost.
var errHadData = errors.New("this member has run before")

// askMembers fills in the members of the etcd that c joins, once it is among them.
func askMembers(c *embed.Config, n *plan.Node) error {
	peers, err := transport.NewTransport(c.PeerTLSInfo, 5*time.Second)
	if err != nil {
		return err
	}
	defer peers.CloseIdleConnections()
	var others []string
	for _, index := range n.Servers {
		if index != n.Index {
			others = append(others, new(peerURL(n, index)).String())
		}
	}
	cluster, err := etcdserver.GetClusterFromRemotePeers(zap.NewNop(), others, peers)
	if err != nil {
		return fmt.Errorf("no other member answers; %s", member.MeshHint)
	}
	var entries []string
	own := memberAt(cluster.Members(), peerURL(n, n.Index))
	for _, m := range cluster.Members() {
		name := m.ID.String()
		if own != nil && m.ID == own.ID {
			name = c.Name
		}
		for _, address := range m.PeerURLs {
			entries = append(entries, name+"="+address)
		}
	}
	if own == nil {
		return errors.New("it has not added this member yet, and does so only while all others are up")
	} else if own.IsStarted() {
		return errHadData
	}
	c.InitialCluster = strings.Join(entries, ",")
	return nil
}

func memberAt(members []*etcdmembers.Member, address url.URL) *etcdmembers.Member {
	for _, m := range members {
		if slices.Contains(m.PeerURLs, address.String()) {
			return m
		}
	}
	return nil
}

// Alone reports whether no other node has a copy of etcd.
func (m *Member) Alone() bool { return len(m.running.Server.Cluster().Members()) == 1 }

// FollowNodes gives each control-plane node a member, until ctx ends. One starts as a
// learner, so a joiner that never arrives costs no vote.
func (m *Member) FollowNodes(ctx context.Context, api kubernetes.Interface) error {
	factory := informers.NewSharedInformerFactory(api, 0)
	nodes, changed := factory.Core().V1().Nodes(), make(chan struct{}, 1)
	wake := func(any) {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	if _, err := nodes.Informer().AddEventHandler(client.OnControlPlanes(wake)); err != nil {
		return err
	}
	factory.Start(ctx.Done())
	factory.WaitForCacheSync(ctx.Done())
	var retry <-chan time.Time
	for said := ""; ; {
		select {
		case <-ctx.Done():
			return nil
		case <-changed:
		case <-retry:
		}
		all, _ := nodes.Lister().List(labels.Everything())
		var wanted []url.URL
		for _, node := range all {
			if peer, ok := member.FromNode(node.Name, node.Annotations); ok && peer.ControlPlane() && peer.Index != m.plan.Index {
				wanted = append(wanted, peerURL(m.plan, peer.Index))
			}
		}
		retry = nil
		if err := m.reconcile(ctx, wanted); err != nil {
			if retry = time.After(500 * time.Millisecond); err.Error() != said {
				klog.InfoS("The members of etcd are changing", "waitingFor", err)
			}
			said = err.Error()
		}
	}
}

// reconcile fails until etcd's other members are those at the wanted addresses.
func (m *Member) reconcile(ctx context.Context, wanted []url.URL) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	server := m.running.Server
	members := server.Cluster().Members()
	if own := peerURL(m.plan, m.plan.Index); len(wanted) > 0 && memberAt(members, own) == nil {
		// The cluster was made before other hosts could join.
		self := server.Cluster().Member(server.MemberID())
		self.PeerURLs = []string{own.String()}
		if _, err := server.UpdateMember(ctx, *self); err != nil {
			return err
		}
	}
	var errs []error
	for _, address := range wanted {
		var err error
		if peer := memberAt(members, address); peer == nil {
			_, err = server.AddMember(ctx, *etcdmembers.NewMemberAsLearner("", types.URLs{address}, "", new(time.Now())))
			err = cmp.Or(err, errors.New("it is new"))
		} else if peer.IsLearner {
			_, err = server.PromoteMember(ctx, uint64(peer.ID))
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", address.Host, err))
		}
	}
	for _, peer := range members {
		if peer.IsLearner && !slices.ContainsFunc(wanted, func(u url.URL) bool { return slices.Contains(peer.PeerURLs, u.String()) }) {
			_, err := server.RemoveMember(ctx, uint64(peer.ID))
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// Retire takes a node's member out of etcd, unless the rest would be no majority.
func (m *Member) Retire(ctx context.Context, node member.Member) error {
	server := m.running.Server
	peer := memberAt(server.Cluster().Members(), peerURL(m.plan, node.Index))
	if peer == nil {
		return nil
	}
	// etcd counts a member as up only once it has been so for five seconds.
	ctx, cancel := context.WithTimeout(ctx, 15*time.Second)
	defer cancel()
	for {
		var err error
		if server.Leader() == peer.ID {
			// A leader that just vanished would lose the deletion that follows.
			err = server.MoveLeader(ctx, uint64(peer.ID), uint64(server.MemberID()))
		}
		if err == nil {
			_, err = server.RemoveMember(ctx, uint64(peer.ID))
		}
		if err == nil || server.Cluster().Member(peer.ID) == nil {
			return nil
		}
		select {
		case <-time.After(time.Second):
		case <-ctx.Done():
			return fmt.Errorf("etcd cannot do without that node now (%w); start the other control-plane nodes, or delete those that are gone first", err)
		}
	}
}
