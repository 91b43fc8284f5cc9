package policy

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// terms are a rule of nftables, or a part of one. They test what is in register 1.
type terms = []expr.Any

func join(parts ...terms) terms { return slices.Concat(parts...) }

// family is one IP version.
type family struct {
	name     string
	number   byte
	addrType nftables.SetDatatype
	// source is the offset of the source address, which the destination follows.
	source uint32
}

var families = []family{{"ip", unix.NFPROTO_IPV4, nftables.TypeIPAddr, 12}, {"ip6", unix.NFPROTO_IPV6, nftables.TypeIP6Addr, 8}}

func familyOf(a netip.Addr) family {
	if a.Is4() {
		return families[0]
	}
	return families[1]
}

func (f family) has(a netip.Addr) bool { return a.BitLen() == 8*int(f.addrType.Bytes) }

func (f family) match() terms { return join(meta(expr.MetaKeyNFPROTO), equal(f.number)) }

// load takes the other party's address, which for egress is the destination.
func (f family) load(d direction) terms {
	offset := f.source
	if d == egress {
		offset += f.addrType.Bytes
	}
	return append(f.match(), &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: f.addrType.Bytes})
}

// loadDestination takes the destination's address, and its port right after that.
func (f family) loadDestination() terms {
	return join(f.load(egress), destinationPort(unix.NFT_REG32_00+f.addrType.Bytes/unix.NFT_REG32_SIZE))
}

var (
	accept = terms{&expr.Verdict{Kind: expr.VerdictAccept}}
	drop   = terms{&expr.Verdict{Kind: expr.VerdictDrop}}

	established = terms{
		&expr.Ct{Key: expr.CtKeySTATE, Register: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Xor: make([]byte, 4),
			Mask: binary.NativeEndian.AppendUint32(nil, expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED)},
		unequal(0, 0, 0, 0)[0],
	}
)

func jump(chain string) terms { return terms{&expr.Verdict{Kind: expr.VerdictJump, Chain: chain}} }

func meta(key expr.MetaKey) terms { return terms{&expr.Meta{Key: key, Register: 1}} }

func transport(register, offset, size uint32) terms {
	return terms{&expr.Payload{DestRegister: register, Base: expr.PayloadBaseTransportHeader, Offset: offset, Len: size}}
}

func destinationPort(register uint32) terms { return transport(register, 2, 2) }

func compare(op expr.CmpOp, value []byte) terms {
	return terms{&expr.Cmp{Op: op, Register: 1, Data: value}}
}

func equal(value ...byte) terms   { return compare(expr.CmpOpEq, value) }
func unequal(value ...byte) terms { return compare(expr.CmpOpNeq, value) }

func between(first, last []byte) terms {
	if slices.Equal(first, last) {
		return equal(first...)
	}
	return join(compare(expr.CmpOpGte, first), compare(expr.CmpOpLte, last))
}

func lookUp(set string) terms { return terms{&expr.Lookup{SourceRegister: 1, SetName: set}} }

// dispatch takes the verdict that a map has for a packet's link.
func dispatch(link expr.MetaKey, verdicts string) terms {
	return append(meta(link), &expr.Lookup{SourceRegister: 1, SetName: verdicts, IsDestRegSet: true, DestRegister: unix.NFT_REG_VERDICT})
}

func linkName(name string) []byte {
	padded := make([]byte, unix.IFNAMSIZ)
	copy(padded, name)
	return padded
}

func protocol(number uint8) terms { return join(meta(expr.MetaKeyL4PROTO), equal(number)) }

// ports matches a rule's protocol and numbered ports.
func ports(r rule) terms {
	if r.protocol == 0 {
		return nil
	}
	return join(protocol(r.protocol), destinationPort(1), between(binary.BigEndian.AppendUint16(nil, r.first), binary.BigEndian.AppendUint16(nil, r.last)))
}
