package images

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"syscall"

	"kelp/internal/contract/registries"
)

// Closed reports whether the node is kept from a port only because it is the host's own.
type Closed func(netip.AddrPort) bool

// dial connects to such a port or to loopback, and to nothing else whatever the
// name resolves to.
func (closed Closed) dial(ctx context.Context, network, address string) (net.Conn, error) {
	if host, _, _ := net.SplitHostPort(address); registries.IsLocalName(host) {
		return dialLoopback(ctx, network, address)
	}
	dialer := net.Dialer{Timeout: registries.DialTimeout, Control: func(_, resolved string, _ syscall.RawConn) error {
		if to, err := netip.ParseAddrPort(resolved); err != nil || !to.Addr().IsLoopback() && !closed(to) {
			return errors.New("the relay reaches only the host itself")
		}
		return nil
	}}
	return dialer.DialContext(ctx, network, address)
}

// answer tells the node whether it needs the relay for an address and port.
func (closed Closed) answer(w http.ResponseWriter, address string) {
	if to, err := netip.ParseAddrPort(address); err == nil && closed(to) {
		w.WriteHeader(http.StatusNoContent)
	} else {
		w.WriteHeader(http.StatusMisdirectedRequest)
	}
}
