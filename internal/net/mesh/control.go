package mesh

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/time/rate"

	"kelp/internal/member"
	"kelp/internal/net/gateway"
	"kelp/internal/net/reach"
	"kelp/internal/untrusted"
)

// The limits on what the node says.
const (
	// MaxMembers is the most nodes that the mesh connects.
	MaxMembers   = 1024
	maxRequest   = MaxMembers << 10
	maxName      = 253
	exchangeRate = 10
	exchangeTime = 5 * time.Second
)

// Exchange is the node's side of the control socket. It names all members, and
// learns the host's own endpoint.
func Exchange(ctx context.Context, socket string, members []member.Member) (own netip.AddrPort, err error) {
	ctx, cancel := context.WithTimeout(ctx, exchangeTime)
	defer cancel()
	conn, err := new(net.Dialer).DialUnix(ctx, "unix", nil, &net.UnixAddr{Net: "unix", Name: socket})
	if err != nil {
		return own, err
	}
	context.AfterFunc(ctx, func() { conn.Close() })
	for _, m := range members {
		if err := json.NewEncoder(conn).Encode(m); err != nil {
			return own, err
		}
	}
	// Only a list with an end is acted on: half of one would cut off the rest.
	if _, err := io.WriteString(conn, "null\n"); err != nil {
		return own, err
	}
	err = json.NewDecoder(conn).Decode(&own)
	return own, err
}

func serveNode(ctx context.Context, listener net.Listener, exchange func([]member.Member) (netip.AddrPort, error)) error {
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	rarely := rate.Sometimes{Interval: time.Minute}
	for pace := rate.NewLimiter(exchangeRate, exchangeRate); pace.Wait(ctx) == nil; {
		conn, err := listener.Accept()
		if ctx.Err() != nil {
			break
		} else if err != nil {
			return err
		}
		if err := answer(conn, exchange); err != nil {
			rarely.Do(func() { slog.Warn("cannot take the node's list of members", "error", untrusted.Text(err.Error())) })
		}
	}
	return nil
}

func answer(conn net.Conn, exchange func([]member.Member) (netip.AddrPort, error)) error {
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(exchangeTime)); err != nil {
		return err
	}
	members, err := readMembers(conn)
	if err != nil {
		return err
	}
	own, err := exchange(members)
	if err != nil {
		return err
	}
	return json.NewEncoder(conn).Encode(own)
}

func readMembers(r io.Reader) (members []member.Member, err error) {
	for in := json.NewDecoder(io.LimitReader(r, maxRequest)); len(members) <= MaxMembers; {
		var m *member.Member
		if err := in.Decode(&m); errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return nil, fmt.Errorf("the list has no end within %d bytes", maxRequest)
		} else if err != nil {
			return nil, fmt.Errorf("%.200s", err)
		} else if m == nil {
			return members, nil
		}
		members = append(members, *m)
	}
	return nil, fmt.Errorf("the list has over %d members", MaxMembers)
}

// rangesOf is all that belongs to the node with an index.
func rangesOf(spec gateway.Spec, index int) (ranges []netip.Prefix) {
	for _, f := range spec.Families() {
		ranges = append(ranges, netip.PrefixFrom(f.Node(index), f.Node(index).BitLen()), f.PodSlice(index))
	}
	return ranges
}

// vet returns the members that can be, with no address that the node should not
// make the host send to. Of two with one index or key, the first stays.
func (s Settings) vet(members []member.Member) (vetted []member.Member) {
	own := s.Mesh.PrivateKey.Public()
	indexes, keys := map[int]bool{}, map[member.Key]bool{{}: true}
	for _, m := range members {
		exists := m.Index >= 0 && m.Index < s.Spec.Addresses.MaxNodes()
		if !exists || indexes[m.Index] || keys[m.MeshKey] || (m.Index == s.Spec.Index) != (m.MeshKey == own) || !isName(m.Name) || !isName(m.Identity) {
			continue
		}
		for _, address := range []*netip.AddrPort{&m.Endpoint, &m.API} {
			if *address = netip.AddrPortFrom(address.Addr().Unmap(), address.Port()); !s.usable(*address) {
				*address = netip.AddrPort{}
			}
		}
		indexes[m.Index], keys[m.MeshKey] = true, true
		vetted = append(vetted, m)
	}
	slices.SortFunc(vetted, func(a, b member.Member) int { return a.Index - b.Index })
	return vetted
}

func (s Settings) usable(e netip.AddrPort) bool {
	a := e.Addr()
	return e.Port() != 0 && (reach.Ordinary(a) || a.IsLoopback() && a.Zone() == "" && s.Mesh.Endpoint.Addr().IsLoopback())
}

func isName(s string) bool {
	return len(s) <= maxName && !strings.ContainsFunc(s, func(r rune) bool { return r <= ' ' || r > '~' })
}
