package mesh

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/time/rate"

	"kelp/internal/contract/member"
	"kelp/internal/host/net/access"
	"kelp/internal/host/net/transit"
	"kelp/internal/sys/untrusted"
)

// The limits on what the node says.
const (
	// MaxMembers is the most nodes that the mesh connects.
	MaxMembers   = 1024
	maxName      = 253
	exchangeRate = 10
	exchangeTime = 5 * time.Second
)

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
			rarely.Do(func() {
				slog.Warn("cannot take the node's list of members", "error", untrusted.Text(fmt.Sprintf("%.200s", err)))
			})
		}
	}
	return nil
}

func answer(conn net.Conn, exchange func([]member.Member) (netip.AddrPort, error)) error {
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(exchangeTime)); err != nil {
		return err
	}
	return member.MeshCall.Answer(conn, func(members []member.Member) (netip.AddrPort, error) {
		if len(members) > MaxMembers {
			return netip.AddrPort{}, fmt.Errorf("the list has over %d members", MaxMembers)
		}
		return exchange(members)
	})
}

// rangesOf is all that belongs to the node with an index.
func rangesOf(spec transit.Spec, index int) (ranges []netip.Prefix) {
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
	return e.Port() != 0 && (access.Ordinary(a) || a.IsLoopback() && a.Zone() == "" && s.Mesh.Endpoint.Addr().IsLoopback())
}

func isName(s string) bool {
	return len(s) <= maxName && !strings.ContainsFunc(s, func(r rune) bool { return r <= ' ' || r > '~' })
}
