package direct

import (
	"bytes"
	"crypto/ecdh"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"io"
	"net/netip"
	"slices"

	"kelp/internal/contract/direct"
	"kelp/internal/contract/member"
)

// Two hosts prove to each other that they have their mesh keys. The called host speaks
// first, so that a caller says nothing to a server of another kind:
//
//	called: protocol, a nonce
//	caller: a nonce, the flow, a MAC of all that was said
//	called: another MAC of it, if the pod takes the connection
//
// Every message has a fixed size, and neither host reads further: the pods' bytes follow.
const (
	protocol  = "kelp direct 1\n"
	nonceSize = 16
	endSize   = 18
	claimSize = nonceSize + 2*endSize
)

var errStranger = errors.New("the other end is no member of the cluster")

// introduce is the caller's part.
func introduce(conn io.ReadWriter, own, peer member.Key, flow direct.Flow) error {
	greeting, err := readExactly(conn, len(protocol)+nonceSize)
	if err != nil {
		return err
	} else if !bytes.HasPrefix(greeting, []byte(protocol)) {
		return errStranger
	}
	claim := appendEnd(appendEnd(nonce(), flow.Local), flow.Peer)
	caller, called, err := macs(own, peer, slices.Concat(greeting, claim))
	if err != nil {
		return err
	} else if _, err := conn.Write(slices.Concat(claim, caller)); err != nil {
		return err
	}
	proof, err := readExactly(conn, sha256.Size)
	if err == nil && !hmac.Equal(proof, called) {
		return errStranger
	}
	return err
}

// identify is the called host's part. keyOf says who may claim a flow. The caller has the connection once confirm has run.
func identify(conn io.ReadWriter, own member.Key, keyOf func(direct.Flow) (member.Key, bool)) (flow direct.Flow, confirm func() error, _ error) {
	greeting := append([]byte(protocol), nonce()...)
	if _, err := conn.Write(greeting); err != nil {
		return flow, nil, err
	}
	message, err := readExactly(conn, claimSize+sha256.Size)
	if err != nil {
		return flow, nil, err
	}
	claim, proof := message[:claimSize], message[claimSize:]
	flow = direct.Flow{Local: parseEnd(claim[nonceSize:]), Peer: parseEnd(claim[nonceSize+endSize:])}
	peer, ok := keyOf(flow)
	if !ok {
		return flow, nil, errStranger
	}
	caller, called, err := macs(own, peer, slices.Concat(greeting, claim))
	if err != nil || !hmac.Equal(proof, caller) {
		return flow, nil, errStranger
	}
	return flow, func() error {
		_, err := conn.Write(called)
		return err
	}, nil
}

// macs returns what each host must say to prove that it has its key, and has seen said.
func macs(own, peer member.Key, said []byte) (caller, called []byte, _ error) {
	private, privateErr := ecdh.X25519().NewPrivateKey(own[:])
	public, publicErr := ecdh.X25519().NewPublicKey(peer[:])
	if err := errors.Join(privateErr, publicErr); err != nil {
		return nil, nil, err
	}
	secret, err := private.ECDH(public)
	sum := func(role string) []byte {
		mac := hmac.New(sha256.New, secret)
		mac.Write(slices.Concat(said, []byte(role)))
		return mac.Sum(nil)
	}
	return sum("caller"), sum("called"), err
}

func nonce() []byte {
	n := make([]byte, nonceSize)
	_, _ = rand.Read(n) // It never fails.
	return n
}

func appendEnd(b []byte, end netip.AddrPort) []byte {
	address := end.Addr().As16()
	return binary.BigEndian.AppendUint16(append(b, address[:]...), end.Port())
}

func parseEnd(b []byte) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom16([16]byte(b)).Unmap(), binary.BigEndian.Uint16(b[16:]))
}

func readExactly(r io.Reader, size int) ([]byte, error) {
	data := make([]byte, size)
	_, err := io.ReadFull(r, data)
	return data, err
}
