package roster

import (
	"context"
	"net"
	"net/netip"
	"time"

	"kelp/internal/contract/member"
)

// Exchange is the node's side of the mesh's control socket. It names all members, and
// learns the host's own endpoint.
func Exchange(ctx context.Context, socket string, members []member.Member) (own netip.AddrPort, err error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	conn, err := new(net.Dialer).DialUnix(ctx, "unix", nil, &net.UnixAddr{Net: "unix", Name: socket})
	if err != nil {
		return own, err
	}
	return member.MeshCall.Do(ctx, conn, members)
}
