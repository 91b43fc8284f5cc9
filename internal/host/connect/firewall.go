package connect

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/connect"
)

// firewall keeps the node from all of the program's ports but those that it serves. It is
// in the program's network namespace, where the node has no rights.
type firewall struct {
	conn  *nftables.Conn
	input *nftables.Chain
}

// newFirewall lets in only what the program has sent to itself, and answers.
func newFirewall() (*firewall, error) {
	conn, err := nftables.New(nftables.AsLasting())
	if err != nil {
		return nil, err
	}
	table := conn.AddTable(&nftables.Table{Name: "kelp-connect", Family: nftables.TableFamilyINet})
	f := &firewall{conn, conn.AddChain(&nftables.Chain{
		Name: "input", Table: table, Type: nftables.ChainTypeFilter, Hooknum: nftables.ChainHookInput,
		Priority: nftables.ChainPriorityFilter, Policy: new(nftables.ChainPolicyDrop),
	})}
	const loopbackIndex, loopbackNet = 1, 127
	f.add(expr.VerdictAccept, meta(expr.MetaKeyIIF, word(loopbackIndex)...))
	// A new namespace takes route_localnet from the host, where it may be on.
	for _, offset := range []uint32{sourceOffset, destinationOffset} {
		f.add(expr.VerdictDrop, meta(expr.MetaKeyNFPROTO, unix.NFPROTO_IPV4), payload(expr.PayloadBaseNetworkHeader, offset, loopbackNet))
	}
	f.add(expr.VerdictAccept, []expr.Any{
		&expr.Ct{Key: expr.CtKeySTATE, Register: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: word(expr.CtStateBitESTABLISHED | expr.CtStateBitRELATED), Xor: word(0)},
		&expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: word(0)},
	})
	return f, f.commit()
}

// The offsets of the addresses in an IPv4 header.
const sourceOffset, destinationOffset = 12, 16

func (f *firewall) open(ports []connect.Port) error {
	// The kernel's answers to a longer batch overflow a socket of the usual size.
	for batch := range slices.Chunk(ports, 32) {
		for _, p := range batch {
			f.add(expr.VerdictAccept, meta(expr.MetaKeyL4PROTO, connect.Protocols[p.Protocol]),
				payload(expr.PayloadBaseTransportHeader, 2, binary.BigEndian.AppendUint16(nil, p.Number)...))
		}
		if err := f.commit(); err != nil {
			return err
		}
	}
	return nil
}

func (f *firewall) add(verdict expr.VerdictKind, matches ...[]expr.Any) {
	f.conn.AddRule(&nftables.Rule{Table: f.input.Table, Chain: f.input, Exprs: append(slices.Concat(matches...), &expr.Verdict{Kind: verdict})})
}

func (f *firewall) commit() error {
	if err := f.conn.Flush(); err != nil {
		return fmt.Errorf("shield the program's ports with nftables: %w", err)
	}
	return nil
}

func word(n uint32) []byte { return binary.NativeEndian.AppendUint32(nil, n) }

func meta(key expr.MetaKey, value ...byte) []expr.Any {
	return []expr.Any{&expr.Meta{Key: key, Register: 1}, &expr.Cmp{Register: 1, Data: value}}
}

func payload(base expr.PayloadBase, offset uint32, value ...byte) []expr.Any {
	return []expr.Any{&expr.Payload{DestRegister: 1, Base: base, Offset: offset, Len: uint32(len(value))}, &expr.Cmp{Register: 1, Data: value}}
}
