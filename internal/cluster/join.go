package cluster

import (
	"cmp"
	"context"
	"encoding/pem"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"kelp/internal/config"
	"kelp/internal/join"
	"kelp/internal/layout"
	"kelp/internal/member"
	"kelp/internal/pki"
	"kelp/internal/plan"
	"kelp/internal/state"
)

// Joining makes a start that of a node of another cluster.
type Joining struct {
	Token join.Token
	// parent is set for a sibling.
	parent string
}

// fits refuses to turn an existing folder into something else.
func (j *Joining) fits(c state.Cluster, old *state.Record) error {
	if j == nil || old == nil {
		return nil
	}
	var obstacle string
	switch {
	case old.Joined == nil:
		obstacle = fmt.Sprintf("you have a cluster called %q, so no node can join under that name", c.Name)
	case !pki.SameAuthority(old.Authority(), j.Token.CA):
		obstacle = fmt.Sprintf("the node %q has joined another cluster", c.Name)
	case old.Worker() == j.Token.ControlPlane:
		obstacle = fmt.Sprintf("the node %q has joined in another role than this token's", c.Name)
	default:
		return nil
	}
	return fmt.Errorf("%s; use another --name, or run %s first", obstacle, Command(c, "delete"))
}

// A standing is a node's place among others, as a start works it out.
type standing struct {
	c       state.Cluster
	joining *Joining
	address hostAddress
	members []member.Member

	invitation join.Invitation
	key        member.Key
	self       member.Member
	// firstCert is set once this start has enrolled the node.
	firstCert []byte
}

// findStanding does all that changes nothing.
func findStanding(ctx context.Context, c state.Cluster, old *state.Record, s Settings, cfg config.Config, p Progress) (*standing, error) {
	st := &standing{c: c, joining: s.Join}
	if cfg.Nodes > 1 && (s.Join != nil || s.Bootstrap != nil || old != nil && old.Joined != nil) {
		return nil, errors.New("nodes: only a cluster's first host takes this setting; here, run kelp join once for each node, each with its own --name")
	} else if _, err := siblingNames(c, cfg.Nodes); err != nil {
		return nil, err
	}
	if s.Bootstrap != nil || old != nil && old.Foreign() != nil {
		return st, nil // It has a foreignStanding, and no mesh.
	}
	var err error
	if st.members, err = c.Node().Peers().Load(); err != nil {
		p.Note(fmt.Sprintf("the list of the other nodes is lost (%v); if this node does not find them, run kelp join with a new token", err))
	}
	if s.Join != nil {
		if st.invitation, err = join.Present(ctx, s.Join.Token); err != nil {
			return nil, err
		}
	}
	st.address, err = chooseAddress(c, old, s, cfg, st.members, p)
	return st, err
}

// greetTime is how long a node that starts waits for news of its cluster.
const greetTime = 5 * time.Second

// take makes the node a member, or asks whether it still is one, and brings
// the record up to date.
func (st *standing) take(ctx context.Context, r *state.Record, cfg config.Config, p Progress) (err error) {
	if !st.address.IsValid() {
		return nil
	}
	if st.key, err = st.c.Node().EnsureKey(); err != nil {
		return err
	}
	key := pki.MemberKey(st.key)
	st.self = member.Member{
		Name: st.c.NodeName(r), Identity: pki.Fingerprint(key.Public()), MeshKey: st.key.Public(),
		Endpoint: netip.AddrPortFrom(st.address.Addr, cmp.Or(cfg.MeshPort, r.APIPort)),
	}
	if !r.Worker() && (st.joining == nil || st.joining.Token.ControlPlane) {
		st.self.API = netip.AddrPortFrom(st.address.Addr, r.APIPort)
	}
	switch {
	case st.joining != nil:
		return st.enrol(ctx, r, cfg, p)
	case r.Joined == nil:
		return nil
	}

	st.self.Index = r.Joined.Index
	line, err := st.line(r.Authority())
	if err != nil {
		return err
	}
	greeting, cancel := context.WithTimeout(ctx, greetTime)
	defer cancel()
	switch w, err := line.Welcome(greeting); {
	case err == nil:
		return st.remember(r, w)
	case errors.Is(err, join.ErrNoMember) && r.Worker():
		return fmt.Errorf("%w: its Node was deleted; join again with a new token, or run %s", err, Command(st.c, "delete"))
	case errors.Is(err, join.ErrNoMember):
		return fmt.Errorf("%w: its Node was deleted; run %s, and then join anew", err, Command(st.c, "delete"))
	}
	// The mesh may get through where this did not, and the start waits for that.
	return nil
}

// line leads to the control-plane nodes other than this one.
func (st *standing) line(ca []byte) (join.Member, error) {
	var first []netip.AddrPort
	if st.joining != nil {
		first = st.joining.Token.Servers
	}
	others := slices.DeleteFunc(slices.Clone(st.members), func(m member.Member) bool { return m.MeshKey == st.key.Public() })
	return join.NewMember(join.Servers(others, first...), ca, pki.MemberKey(st.key))
}

func (st *standing) enrol(ctx context.Context, r *state.Record, cfg config.Config, p Progress) error {
	done := p.Step("Joining the cluster")
	line, err := st.line(st.joining.Token.CA)
	if err != nil {
		return err
	}
	w, err := line.Welcome(ctx)
	if errors.Is(err, join.ErrNoMember) && r.Joined != nil && !r.Worker() {
		return fmt.Errorf("%w, and its copy of etcd is of no use; run %s first", err, Command(st.c, "delete"))
	} else if errors.Is(err, join.ErrNoMember) {
		application := join.Application{MeshKey: st.self.MeshKey, Endpoint: st.self.Endpoint, API: st.self.API}
		if st.firstCert, err = st.invitation.Enrol(ctx, st.c.Name, pki.MemberKey(st.key), application); err == nil {
			w, err = line.AwaitWelcome(ctx)
		}
	}
	if err != nil {
		return err
	}
	if err := checkFixed(st.c, w.Addresses, cfg.Network); err != nil {
		if r.Joined == nil {
			_ = line.Leave(ctx) // If this fails, the key stays and the next try is the same node.
		}
		return err
	}
	r.Joined = &state.Joined{Worker: !st.self.ControlPlane(), Parent: st.joining.parent}
	done()
	return st.remember(r, w)
}

func (st *standing) remember(r *state.Record, w join.Welcome) error {
	r.Joined.Cluster, r.Joined.Index, r.Addresses = w.Cluster, w.Self.Index, w.Addresses
	if r.Worker() || r.CA == nil {
		r.CA = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: w.CA})
	}
	st.self.Index, st.members = w.Self.Index, w.Members
	return st.c.Node().Peers().Save(w.Members)
}

// settle completes the plan once the record is saved, and returns the mesh.
func (st *standing) settle(r *state.Record, n *plan.Node) (*member.Mesh, error) {
	if !st.address.IsValid() {
		return nil, nil
	}
	n.Member = &st.self
	for _, m := range st.members {
		if m.ControlPlane() {
			n.Servers = append(n.Servers, m.Index)
		}
	}
	if j := r.Joined; j != nil {
		n.Cluster, n.Index, n.Joined, n.Worker, n.Sibling = j.Cluster, j.Index, true, j.Worker, j.Parent != ""
	}
	mesh := &member.Mesh{PrivateKey: st.key, Endpoint: st.self.Endpoint, Follow: st.address.follows, Peers: st.c.Node().Peers()}
	if st.firstCert == nil || !n.Worker {
		return mesh, nil
	}
	// The keeper asks for the other certificates.
	if err := os.MkdirAll(st.c.Node().Data(), 0o755); err != nil {
		return nil, err
	}
	data, err := os.OpenRoot(st.c.Node().Data())
	if err != nil {
		return nil, err
	}
	defer data.Close()
	path := layout.Kubelet.File()
	return mesh, pki.Accept(data, pki.Files{path: st.firstCert}, []string{path}, pki.MemberKey(st.key))
}
