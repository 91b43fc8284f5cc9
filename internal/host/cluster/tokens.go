package cluster

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"time"

	"kelp/internal/contract/pki"
	"kelp/internal/host/join"
	"kelp/internal/host/keeper"
	"kelp/internal/host/state"
)

// CheckAdmin fails for a node that has no administrator's credentials.
func CheckAdmin(c state.Cluster) error {
	r, _ := c.Load()
	switch {
	case !r.Role().IsWorker():
		return nil
	case r.Role().IsSibling():
		return fmt.Errorf("%q is a worker of the cluster %q; use --name %[2]s", c.Name, r.Joined.Parent)
	}
	return fmt.Errorf("%q is a worker, which has no rights over its cluster; run this on a control-plane node's host", c.Name)
}

// admin reaches the API of a running control-plane node.
func admin(ctx context.Context, c state.Cluster) (*join.Admin, keeper.Status, error) {
	if err := CheckAdmin(c); err != nil {
		return nil, keeper.Status{}, err
	}
	status, err := liveStatus(ctx, c)
	if err != nil {
		return nil, status, err
	}
	record, err := load(c)
	if err != nil {
		return nil, status, err
	}
	a, err := adminAt(c, netip.AddrPortFrom(loopback, record.APIPort))
	return a, status, err
}

func adminAt(c state.Cluster, server netip.AddrPort) (*join.Admin, error) {
	data, err := os.OpenRoot(c.Node().Data())
	if err != nil {
		return nil, err
	}
	defer data.Close()
	credentials, err := pki.ReadAdmin(data)
	if err != nil {
		return nil, err
	}
	return join.NewAdmin(server, credentials)
}

func errNotAdvertised(c state.Cluster) error {
	return fmt.Errorf("other hosts cannot reach cluster %q; run %s, then %s with one of %s",
		c.Name, Command(c, "down"), Command(c, "up --advertise-address IP"), hostAddresses())
}

// CreateToken makes a token with which nodes can join for this long.
func CreateToken(ctx context.Context, c state.Cluster, life time.Duration, controlPlane bool) (join.Token, error) {
	a, status, err := admin(ctx, c)
	if err != nil {
		return join.Token{}, err
	}
	if status.Member == nil || controlPlane && status.Member.API.Addr().IsLoopback() {
		return join.Token{}, errNotAdvertised(c)
	}
	if err := checkAdvertised(c, status.Member); err != nil {
		return join.Token{}, err
	}
	return a.CreateToken(ctx, status.Member.API, life, controlPlane)
}

// Tokens lists the cluster's tokens.
func Tokens(ctx context.Context, c state.Cluster) ([]join.TokenInfo, error) {
	a, _, err := admin(ctx, c)
	if err != nil {
		return nil, err
	}
	return a.Tokens(ctx)
}

// RevokeToken deletes a token.
func RevokeToken(ctx context.Context, c state.Cluster, id string) error {
	a, _, err := admin(ctx, c)
	if err != nil {
		return err
	}
	return a.Revoke(ctx, id)
}
