package transit

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/host/net/access"
)

// ErrNoTProxy reports a kernel that cannot run the built-in driver.
var ErrNoTProxy = errors.New("the kernel has no nftables tproxy (module nft_tproxy)")

func (s Spec) interceptRules() error {
	r := newRuleset()
	in := r.prerouting()
	// These need no help to find their socket.
	r.add(in, protocol(unix.IPPROTO_TCP), opening(expr.CmpOpNeq), accept)
	for _, f := range s.Families() {
		r.add(in, to(single(f.Gateway())), toPort(DNSPort), accept)
	}
	if err := r.conn.Flush(); err != nil {
		return fmt.Errorf("add nftables rules: %w; ask an admin to run: modprobe nf_tables", err)
	}
	for _, f := range s.Families() {
		r.add(in, version(f.Gateway()), protocol(unix.IPPROTO_UDP), tproxy(f.Gateway()), accept)
		r.add(in, version(f.Gateway()), protocol(unix.IPPROTO_TCP), marked, tproxy(f.Gateway()), accept)
	}
	// While the agent restarts, senders should try again and not give up.
	r.add(in, protocol(unix.IPPROTO_UDP), drop)
	r.add(in, protocol(unix.IPPROTO_TCP), drop)
	if err := r.conn.Flush(); err != nil {
		return fmt.Errorf("%w: %w", ErrNoTProxy, err)
	}
	return nil
}

func (s Spec) forwardRules(out string, routers []netip.Addr) error {
	r := newRuleset()
	in := r.prerouting()
	// The agent connects from its clients' addresses, so answers must stay here.
	r.add(in, from(NodeLink), reply, mark, accept)
	for _, f := range s.Families() {
		r.add(in, from(NodeLink), to(single(f.Host())), protocol(unix.IPPROTO_TCP), opening(expr.CmpOpEq), drop)
		// The agent's sockets here are for the node alone.
		r.add(in, from(out), to(f.Nodes), drop)
	}

	forward := r.chain("forward", nftables.ChainTypeFilter, nftables.ChainHookForward, nftables.ChainPriorityFilter)
	r.add(forward, established, accept)
	r.add(forward, from(out), drop)
	for _, rule := range access.New(s.Addresses, config.Network{}).Rules() {
		if rule.Fixed {
			r.add(forward, to(rule.Range), prohibit)
		}
	}
	for _, router := range routers {
		r.add(forward, to(single(router)), prohibit)
	}
	s.hostRules(r, forward, out)
	nat := r.chain("postrouting", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource)
	r.add(nat, meta(expr.MetaKeyOIFNAME, linkName(out)), terms{&expr.Masq{}})
	if err := errors.Join(r.err, r.conn.Flush()); err != nil {
		return fmt.Errorf("add nftables rules: %w; ask an admin to run: modprobe -a nft_ct nft_masq nft_reject_inet", err)
	}
	return nil
}

// nodeRules keep the user's connections to the API out of the node's conntrack
// table, which a pod can fill.
func (s Spec) nodeRules() error {
	r, f := newRuleset(), s.Addresses.IPv4
	client, node := single(f.Client()), single(f.Node(s.Index))
	in := r.chain("prerouting", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityRaw)
	out := r.chain("output", nftables.ChainTypeFilter, nftables.ChainHookOutput, nftables.ChainPriorityRaw)
	r.add(in, protocol(unix.IPPROTO_TCP), toPort(nodefs.APIPort), to(node), source(client), terms{&expr.Notrack{}})
	r.add(out, protocol(unix.IPPROTO_TCP), fromPort(nodefs.APIPort), to(client), source(node), terms{&expr.Notrack{}})
	if err := r.conn.Flush(); err != nil {
		return fmt.Errorf("add nftables rules: %w; the kernel needs the modules nf_tables and nft_ct", err)
	}
	return nil
}

type ruleset struct {
	conn  *nftables.Conn
	table *nftables.Table
	added int
	err   error
}

func newRuleset() *ruleset {
	conn := &nftables.Conn{}
	return &ruleset{conn: conn, table: conn.AddTable(table())}
}

func table() *nftables.Table {
	return &nftables.Table{Name: "kelp-uplink", Family: nftables.TableFamilyINet}
}

func (r *ruleset) addSet(set *nftables.Set, elements ...nftables.SetElement) {
	r.err = errors.Join(r.err, r.conn.AddSet(set, elements))
}

func (r *ruleset) prerouting() *nftables.Chain {
	return r.chain("prerouting", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityMangle)
}

func (r *ruleset) chain(name string, kind nftables.ChainType, hook *nftables.ChainHook, priority *nftables.ChainPriority) *nftables.Chain {
	return r.conn.AddChain(&nftables.Chain{Name: name, Table: r.table, Type: kind, Hooknum: hook, Priority: priority})
}

func (r *ruleset) add(chain *nftables.Chain, parts ...terms) {
	r.conn.AddRule(&nftables.Rule{Table: r.table, Chain: chain, Exprs: slices.Concat(parts...)})
	// The kernel's answers to a longer batch overflow a socket of the usual size.
	if r.added++; r.added%32 == 0 && r.err == nil {
		r.err = r.conn.Flush()
	}
}

// terms are a part of a rule.
type terms = []expr.Any

var (
	accept   = terms{&expr.Verdict{Kind: expr.VerdictAccept}}
	drop     = terms{&expr.Verdict{Kind: expr.VerdictDrop}}
	prohibit = terms{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_ADMIN_PROHIBITED}}
	reset    = terms{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}}
	marked   = meta(expr.MetaKeyMARK, word(Mark))
	mark     = terms{&expr.Immediate{Register: 1, Data: word(Mark)}, &expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: 1}}
	reply    = terms{&expr.Ct{Key: expr.CtKeyDIRECTION, Register: 1}, compare(expr.CmpOpEq, 1)}

	established = terms{
		&expr.Ct{Key: expr.CtKeySTATE, Register: 1},
		mask(word(expr.CtStateBitESTABLISHED | expr.CtStateBitRELATED)...), compare(expr.CmpOpNeq, word(0)...),
	}
)

func word(n uint32) []byte { return binary.NativeEndian.AppendUint32(nil, n) }

func linkName(name string) []byte { return append([]byte(name), 0) }

func compare(op expr.CmpOp, value ...byte) expr.Any {
	return &expr.Cmp{Op: op, Register: 1, Data: value}
}

func mask(bits ...byte) expr.Any {
	return &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: uint32(len(bits)), Mask: bits, Xor: make([]byte, len(bits))}
}

func load(base expr.PayloadBase, offset, size int) expr.Any {
	return &expr.Payload{DestRegister: 1, Base: base, Offset: uint32(offset), Len: uint32(size)}
}

func meta(key expr.MetaKey, value []byte) terms {
	return terms{&expr.Meta{Key: key, Register: 1}, compare(expr.CmpOpEq, value...)}
}

func from(link string) terms { return meta(expr.MetaKeyIIFNAME, linkName(link)) }

func protocol(number byte) terms { return meta(expr.MetaKeyL4PROTO, []byte{number}) }

// family is the number of like's IP version, for netfilter and sockets alike.
func family(like netip.Addr) byte {
	if like.Is4() {
		return unix.NFPROTO_IPV4
	}
	return unix.NFPROTO_IPV6
}

func version(like netip.Addr) terms { return meta(expr.MetaKeyNFPROTO, []byte{family(like)}) }

func source(r netip.Prefix) terms { return within(r, 12, 8) }

func to(r netip.Prefix) terms { return within(r, 16, 24) }

// within matches the address at an offset in the header of r's IP version.
func within(r netip.Prefix, offset, offset6 int) terms {
	address := r.Addr().AsSlice()
	if r.Addr().Is6() {
		offset = offset6
	}
	return append(version(r.Addr()), load(expr.PayloadBaseNetworkHeader, offset, len(address)),
		mask(netipx.PrefixIPNet(r).Mask...), compare(expr.CmpOpEq, address...))
}

func fromPort(number uint16) terms { return port(0, number) }

func toPort(number uint16) terms { return port(2, number) }

func port(offset int, number uint16) terms {
	return terms{load(expr.PayloadBaseTransportHeader, offset, 2), compare(expr.CmpOpEq, byte(number>>8), byte(number))}
}

// opening matches the first SYN of a connection, or with CmpOpNeq any other
// segment. The node's is dropped: the agent has seen it, and sends it again,
// marked, once the real destination has answered.
func opening(op expr.CmpOp) terms {
	const syn, ack = 0x02, 0x10
	return terms{load(expr.PayloadBaseTransportHeader, 13, 1), mask(syn | ack), compare(op, syn)}
}

func tproxy(like netip.Addr) terms {
	return terms{
		&expr.Immediate{Register: 1, Data: access.Loopback(like).AsSlice()},
		&expr.Immediate{Register: 2, Data: binary.BigEndian.AppendUint16(nil, ProxyPort)},
		&expr.TProxy{Family: family(like), TableFamily: unix.NFPROTO_INET, RegAddr: 1, RegPort: 2},
	}
}
