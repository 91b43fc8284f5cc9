package cluster

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"time"

	"kelp/internal/contract/member"
	"kelp/internal/contract/pki"
	"kelp/internal/host/join"
	"kelp/internal/host/kubeconfig"
	"kelp/internal/host/state"
)

// loginAdmin is admin, also from a host that shares the state folder. It returns the CA certificates too.
func loginAdmin(ctx context.Context, c state.Cluster) (a *join.Admin, ca []byte, err error) {
	if r, _ := c.Load(); runsElsewhere(c, r) {
		a, err = adminAt(c, r.Advertised)
	} else {
		a, _, err = admin(ctx, c)
	}
	if err != nil {
		return nil, nil, err
	}
	data, err := os.OpenRoot(c.Node().Data())
	if err != nil {
		return nil, nil, err
	}
	defer data.Close()
	credentials, err := pki.ReadAdmin(data)
	return a, credentials.CA, err
}

// LoginOptions describe a new login.
type LoginOptions struct {
	Name   string
	Groups []string
	Life   time.Duration
	join.Rights
}

// CreateLogin makes a login, and hands its kubeconfig to deliver. If that fails, it revokes the
// login. The kubeconfig names the server that it returns: the advertised address, or else loopback.
func CreateLogin(ctx context.Context, c state.Cluster, o LoginOptions, deliver func([]byte) error) (made join.NewLogin, server netip.AddrPort, _ error) {
	a, ca, err := loginAdmin(ctx, c)
	if err != nil {
		return made, server, err
	}
	r, err := load(c)
	if err != nil {
		return made, server, err
	}
	if server = r.Advertised; !server.IsValid() || server.Addr().IsLoopback() {
		server = netip.AddrPortFrom(loopback, r.APIPort)
	}
	if err := checkAdvertised(c, &member.Member{API: server}); err != nil && !runsElsewhere(c, r) {
		return made, server, err
	}
	if made, err = a.CreateLogin(ctx, o.Name, o.Groups, o.Life, o.Rights, ca); err != nil {
		return made, server, err
	}
	// The colleague may have a cluster of this name too.
	file := kubeconfig.Login{Name: o.Name + "@kelp-" + c.Name, Server: "https://" + server.String(), CA: ca, Token: made.Token}
	if len(o.Namespaces) > 0 {
		file.Namespace = o.Namespaces[0]
	}
	data, err := file.Render()
	if err == nil {
		err = deliver(data)
	}
	if err != nil {
		err = errors.Join(err, a.RevokeLogin(context.WithoutCancel(ctx), o.Name))
	}
	return made, server, err
}

// Logins lists the cluster's logins.
func Logins(ctx context.Context, c state.Cluster) ([]join.LoginInfo, error) {
	a, ca, err := loginAdmin(ctx, c)
	if err != nil {
		return nil, err
	}
	return a.Logins(ctx, ca)
}

// RevokeLogin ends a login.
func RevokeLogin(ctx context.Context, c state.Cluster, name string) error {
	a, _, err := loginAdmin(ctx, c)
	if err != nil {
		return err
	}
	return a.RevokeLogin(ctx, name)
}
