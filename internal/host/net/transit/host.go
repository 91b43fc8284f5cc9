package transit

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/ports"
	"kelp/internal/host/net/refusal"
)

// With another driver than the built-in one, flows never reach the agent. So the
// gateway's rules close the denied ranges and the host's addresses, from sets that
// the agent keeps up to date, and note what they refuse in a set that the agent
// empties. The methods here act on the calling thread's namespace.

// maxRefused is how many refused flows of an IP version wait for the agent.
const maxRefused = 1024

// hostSets are those of one IP version. In a key, each field fills whole words.
type hostSets struct {
	// like is the unspecified address.
	like netip.Addr
	// denied and closed have ranges, and open an address, a protocol and a port; like
	// stands for every address. refused has two addresses, a protocol and two ports.
	denied, closed, open, refused *nftables.Set
}

func (s Spec) hostSets() (all []hostSets) {
	for _, f := range s.Families() {
		like, address := everything(f.Gateway()).Addr(), nftables.TypeIP6Addr
		if like.Is4() {
			address = nftables.TypeIPAddr
		}
		set := func(name string, fields ...nftables.SetDatatype) *nftables.Set {
			return &nftables.Set{Table: table(), Name: name + "-" + address.Name, KeyType: nftables.MustConcatSetType(fields...)}
		}
		h := hostSets{like, set("denied", address), set("closed", address), set("open", address, nftables.TypeInetProto, nftables.TypeInetService),
			set("refused", address, address, nftables.TypeInetProto, nftables.TypeInetService, nftables.TypeInetService)}
		h.denied.Interval, h.closed.Interval, h.refused.Dynamic, h.refused.Size = true, true, true, maxRefused
		all = append(all, h)
	}
	return all
}

// hostRules ends the chain ranges with the denied ones, and adds the chains for the host's addresses.
func (s Spec) hostRules(r *ruleset, ranges *nftables.Chain, out string) {
	regular := func(name string) *nftables.Chain { return r.chain(name, "", nil, nil) }
	note, denied, host := regular("note"), regular("denied"), regular("host")
	// This comes after the ranges, which may deny the host's addresses outright.
	forward := r.chain("forward-host", nftables.ChainTypeFilter, nftables.ChainHookForward, nftables.ChainPriorityRef(*nftables.ChainPriorityFilter+1))
	r.add(forward, from(out), accept)
	r.add(forward, protocol(unix.IPPROTO_TCP), opening(expr.CmpOpNeq), established, accept)
	r.add(host, protocol(unix.IPPROTO_ICMP), accept)
	r.add(host, protocol(unix.IPPROTO_ICMPV6), accept)
	for _, h := range s.hostSets() {
		// Until the agent has filled the sets, all addresses are denied and closed.
		r.addSet(h.denied, nftables.SetElement{Key: h.like.AsSlice()})
		r.addSet(h.closed, nftables.SetElement{Key: h.like.AsSlice()})
		r.addSet(h.open)
		r.addSet(h.refused)
		src, dst := addressField(h.like, 12, 8), addressField(h.like, 16, 24)
		r.add(ranges, version(h.like), key(dst), lookUp(h.denied), jump(denied))
		r.add(forward, version(h.like), key(dst), lookUp(h.closed), jump(host))
		for _, address := range []field{dst, constantField(h.like.AsSlice())} {
			r.add(host, version(h.like), key(address, protocolField, portField(2)), lookUp(h.open), accept)
		}
		r.add(note, version(h.like), key(src, dst, protocolField, portField(0), portField(2)),
			terms{&expr.Dynset{SrcRegKey: unix.NFT_REG32_00, SetName: h.refused.Name, SetID: h.refused.ID, Operation: unix.NFT_DYNSET_OP_ADD}})
	}
	r.add(denied, jump(note))
	// Only a reset ends a connection that was open, which EndFlows has made new again.
	r.add(denied, protocol(unix.IPPROTO_TCP), opening(expr.CmpOpNeq), reset)
	r.add(denied, prohibit)
	r.add(host, jump(note))
	r.add(host, protocol(unix.IPPROTO_TCP), reset)
	r.add(host, terms{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_PORT_UNREACH}})
}

// DenyRanges replaces the addresses that the settings deny.
func (s Spec) DenyRanges(denied *netipx.IPSet) error {
	return s.replace("denied ranges", func(h hostSets) (*nftables.Set, []nftables.SetElement) { return h.denied, h.intervals(denied) })
}

// CloseAddresses replaces the addresses that are closed but for their open ports.
func (s Spec) CloseAddresses(closed *netipx.IPSet) error {
	return s.replace("addresses", func(h hostSets) (*nftables.Set, []nftables.SetElement) { return h.closed, h.intervals(closed) })
}

func (h hostSets) intervals(addresses *netipx.IPSet) (elements []nftables.SetElement) {
	for _, r := range addresses.Ranges() {
		if r.From().Is4() != h.like.Is4() {
			continue
		}
		elements = append(elements, nftables.SetElement{Key: r.From().AsSlice()})
		if end := r.To().Next(); end.IsValid() {
			elements = append(elements, nftables.SetElement{Key: end.AsSlice(), IntervalEnd: true})
		}
	}
	return elements
}

// OpenPorts replaces the ports that are open at those addresses.
func (s Spec) OpenPorts(open []ports.Socket) error {
	return s.replace("open ports", func(h hostSets) (_ *nftables.Set, elements []nftables.SetElement) {
		for _, socket := range open {
			if a, port := socket.Address.Addr(), socket.Address.Port(); a.Is4() == h.like.Is4() {
				elements = append(elements, nftables.SetElement{Key: append(a.AsSlice(), protocolNumbers[socket.Protocol], 0, 0, 0, byte(port>>8), byte(port), 0, 0)})
			}
		}
		return h.open, elements
	})
}

var protocolNumbers = map[ports.Protocol]byte{ports.TCP: unix.IPPROTO_TCP, ports.UDP: unix.IPPROTO_UDP}

// replace changes a set of each IP version in one step.
func (s Spec) replace(what string, content func(hostSets) (*nftables.Set, []nftables.SetElement)) error {
	conn := &nftables.Conn{}
	for _, h := range s.hostSets() {
		set, elements := content(h)
		conn.FlushSet(set)
		// One message holds 64 KiB of them.
		for part := range slices.Chunk(elements, 1024) {
			if err := conn.SetAddElements(set, part); err != nil {
				return err
			}
		}
	}
	if err := conn.Flush(); err != nil {
		return fmt.Errorf("tell the gateway the host's %s: %w", what, err)
	}
	return nil
}

// TakeRefused returns the TCP and UDP flows that were refused since the last call.
func (s Spec) TakeRefused() (flows []refusal.Flow, _ error) {
	conn := &nftables.Conn{}
	for _, h := range s.hostSets() {
		elements, err := conn.GetSetElements(h.refused)
		if err == nil && len(elements) > 0 {
			err = conn.SetDeleteElements(h.refused, elements)
		}
		if err != nil {
			return nil, err
		}
		size := h.like.BitLen() / 8
		for _, e := range elements {
			src, _ := netip.AddrFromSlice(e.Key[:size])
			dst, _ := netip.AddrFromSlice(e.Key[size : 2*size])
			rest := e.Key[2*size:]
			for protocol, number := range protocolNumbers {
				if rest[0] == number {
					flows = append(flows, refusal.Flow{Protocol: protocol,
						Src: netip.AddrPortFrom(src, binary.BigEndian.Uint16(rest[4:])), Dst: netip.AddrPortFrom(dst, binary.BigEndian.Uint16(rest[8:]))})
				}
			}
		}
	}
	return flows, conn.Flush()
}

// A field is a part of a set's key. It loads itself at a register, and says how
// many bytes it has.
type field func(register uint32) (_ expr.Any, size int)

func key(fields ...field) (loads terms) {
	register := uint32(unix.NFT_REG32_00)
	for _, f := range fields {
		load, size := f(register)
		loads, register = append(loads, load), register+uint32(size+3)/4
	}
	return loads
}

func payloadField(base expr.PayloadBase, offset, size int) field {
	return func(register uint32) (expr.Any, int) {
		return &expr.Payload{DestRegister: register, Base: base, Offset: uint32(offset), Len: uint32(size)}, size
	}
}

func addressField(like netip.Addr, offset, offset6 int) field {
	if like.Is6() {
		offset = offset6
	}
	return payloadField(expr.PayloadBaseNetworkHeader, offset, like.BitLen()/8)
}

func portField(offset int) field { return payloadField(expr.PayloadBaseTransportHeader, offset, 2) }

func protocolField(register uint32) (expr.Any, int) {
	return &expr.Meta{Key: expr.MetaKeyL4PROTO, Register: register}, 1
}

func constantField(value []byte) field {
	return func(register uint32) (expr.Any, int) {
		return &expr.Immediate{Register: register, Data: value}, len(value)
	}
}

func lookUp(set *nftables.Set) terms {
	return terms{&expr.Lookup{SourceRegister: unix.NFT_REG32_00, SetName: set.Name, SetID: set.ID}}
}

func jump(chain *nftables.Chain) terms {
	return terms{&expr.Verdict{Kind: expr.VerdictJump, Chain: chain.Name}}
}
