package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"kelp/internal/contract/config"
	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/pki"
	"kelp/internal/contract/plan"
	"kelp/internal/host/join"
	"kelp/internal/host/state"
)

// A membership is a node's place among the others, as a start works it out.
type membership struct {
	c       state.Cluster
	joining *Joining
	address hostAddress
	members []member.Member

	invitation join.Invitation
	key        member.Key
	// newKey is set if key is not stored yet, and lostKey if the node has had another.
	newKey, lostKey bool
	self            member.Member
	// firstCert is set once this start has enrolled the node.
	firstCert []byte
}

// findMembership changes nothing. It returns nil for a cluster that no node can join.
func findMembership(ctx context.Context, c state.Cluster, old *state.Record, o UpOptions, cfg config.Config, p Progress) (*membership, error) {
	ms := &membership{c: c, joining: o.Join}
	var err error
	ms.members, err = c.Node().Peers().Load()
	if old.Role().HasJoined() && o.Join == nil && !ms.hasOtherControlPlane(c.NodeName(old)) && (old.Role().IsWorker() || len(ms.members) == 0) {
		return nil, fmt.Errorf("%s and its copy are damaged or missing, so the node does not know where its cluster is; run kelp join with a new token, which keeps the node's data", c.Node().Peers())
	} else if err != nil {
		p.Note(fmt.Sprintf("the list of the other nodes is lost (%v), so the node asks its cluster for a new one", err))
	}
	if o.Join != nil {
		if ms.invitation, err = join.Present(ctx, o.Join.Token); err != nil {
			return nil, err
		}
	}
	if ms.address, err = chooseAddress(c, old, o, cfg, ms.members, p); err != nil || !ms.address.IsValid() {
		return nil, err
	}
	return ms, ms.findKey(old)
}

// hostAddress is where the others reach the node. It is not valid if ms is nil.
func (ms *membership) hostAddress() hostAddress {
	if ms == nil {
		return hostAddress{}
	}
	return ms.address
}

// welcomeTime is how long a node that starts waits for news of its cluster.
const welcomeTime = 5 * time.Second

// confirm makes the node a member, or asks whether it still is one, and brings
// the record up to date.
func (ms *membership) confirm(ctx context.Context, r *state.Record, cfg config.Config, p Progress) (err error) {
	key := pki.MemberKey(ms.key)
	ms.self = member.Member{
		Name: ms.c.NodeName(r), Identity: pki.Fingerprint(key.Public()), MeshKey: ms.key.Public(),
		Endpoint: netip.AddrPortFrom(ms.address.Addr, cmp.Or(cfg.MeshPort, r.APIPort)),
	}
	if !r.Role().IsWorker() && (ms.joining == nil || ms.joining.Token.ControlPlane) {
		ms.self.API = netip.AddrPortFrom(ms.address.Addr, r.APIPort)
	}
	if err := ms.keepKey(ctx, r, p); err != nil {
		return err
	}
	switch {
	case ms.joining != nil:
		return ms.enrol(ctx, r, cfg, p)
	case !r.Role().HasJoined():
		return nil
	}

	ms.self.Index = r.Joined.Index
	api, err := ms.controlPlane(r.Authority())
	if err != nil {
		return err
	}
	brief, cancel := context.WithTimeout(ctx, welcomeTime)
	defer cancel()
	switch w, err := api.Welcome(brief); {
	case err == nil:
		return ms.remember(r, w)
	case errors.Is(err, member.ErrNoMember):
		return explainMembership(ms.c, r, err)
	}
	// The mesh may get through where this did not, and the start waits for that.
	return nil
}

// controlPlane returns a client of the control-plane nodes other than this one.
func (ms *membership) controlPlane(ca []byte) (join.Member, error) {
	var first []netip.AddrPort
	if ms.joining != nil {
		first = ms.joining.Token.Servers
	} else if c, ok := HomeCluster(ms.c); ok {
		// It may have moved.
		if r, _ := c.Load(); r != nil && r.Advertised.IsValid() {
			first = append(first, r.Advertised)
		}
	}
	others := slices.DeleteFunc(slices.Clone(ms.members), func(m member.Member) bool { return m.MeshKey == ms.key.Public() })
	return join.NewMember(join.Servers(others, first...), ca, pki.MemberKey(ms.key))
}

func (ms *membership) enrol(ctx context.Context, r *state.Record, cfg config.Config, p Progress) error {
	done := p.Step("Joining the cluster")
	api, err := ms.controlPlane(ms.joining.Token.CA)
	if err != nil {
		return err
	}
	w, err := api.Welcome(ctx)
	// A node that was restored from a snapshot has no index yet, and no etcd.
	if errors.Is(err, member.ErrNoMember) && r.Role() == plan.ControlPlane && r.Joined.Index != 0 {
		return fmt.Errorf("%w, and its copy of etcd is of no use; run %s first", err, Command(ms.c, "delete"))
	} else if errors.Is(err, member.ErrNoMember) {
		if err := saveInvitation(ctx, ms.c, ms.joining.Token, p); err != nil {
			return err
		}
		application := member.Application{MeshKey: ms.self.MeshKey, Endpoint: ms.self.Endpoint, API: ms.self.API, KnowsRotation: true}
		if ms.firstCert, err = ms.invitation.Enrol(ctx, ms.self.Name, pki.MemberKey(ms.key), application); err == nil {
			w, err = api.AwaitWelcome(ctx)
		} else if ms.lostKey && errors.Is(err, join.ErrRefused) {
			// The next start must still find that the key is lost.
			err = errors.Join(err, os.Remove(ms.c.Node().KeyFile()))
		}
	}
	if err != nil {
		return err
	}
	if err := checkFixed(ms.c, w.Addresses, cfg.Network); err != nil {
		if !r.Role().HasJoined() {
			_ = api.Leave(ctx) // If this fails, the key stays and the next try is the same node.
		}
		return err
	}
	_ = os.Remove(orphanFile(ms.c)) // Only a worker that has outlived its cluster has one.
	r.Joined = &state.Joined{Worker: !ms.self.ControlPlane(), Parent: ms.joining.parent}
	done()
	return ms.remember(r, w)
}

func (ms *membership) remember(r *state.Record, w member.Welcome) error {
	r.Joined.Cluster, r.Joined.Index, r.Addresses = w.Cluster, w.Self.Index, w.Addresses
	ca := pki.CertPEM(w.CA)
	// During a rotation a worker has both authorities, unless it has left the cluster meanwhile.
	isRotating := r.Rotation != nil && ms.firstCert == nil && slices.ContainsFunc(pki.Fingerprints(ca), func(key string) bool { return key == r.Rotation.From || key == r.Rotation.To })
	if r.Role().IsWorker() && !isRotating || r.CA == nil {
		r.CA, r.Rotation = ca, nil
	}
	ms.self.Index, ms.members = w.Self.Index, w.Members
	return ms.c.Node().Peers().Save(w.Members)
}

// mesh is what connects the node to the others, and nil if ms is.
func (ms *membership) mesh() *member.Mesh {
	if ms == nil {
		return nil
	}
	return &member.Mesh{PrivateKey: ms.key, Endpoint: ms.self.Endpoint, Follow: ms.address.follows, Peers: ms.c.Node().Peers()}
}

// saveFirstCertificate stores that of a worker which has just enrolled. The
// keeper asks for the other certificates.
func (ms *membership) saveFirstCertificate(r *state.Record) error {
	if ms.firstCert == nil || !r.Role().IsWorker() {
		return nil
	}
	if err := os.MkdirAll(ms.c.Node().Data(), 0o755); err != nil {
		return err
	}
	data, err := os.OpenRoot(ms.c.Node().Data())
	if err != nil {
		return err
	}
	defer data.Close()
	path := nodefs.Kubelet.File()
	return pki.Accept(data, pki.Files{path: ms.firstCert}, []string{path}, pki.MemberKey(ms.key))
}
