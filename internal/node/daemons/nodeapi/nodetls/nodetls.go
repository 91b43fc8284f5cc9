// Package nodetls connects a node to another node's API.
package nodetls

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/http"
	"os"
	"time"

	"kelp/internal/contract/nodefs"
)

// connectTime allows for a few handshakes of the mesh, which are 5 s apart.
const connectTime = 20 * time.Second

// Pings end the requests of a peer that has died or is cut off.
var Pings = &http.HTTP2Config{SendPingTimeout: 30 * time.Second, PingTimeout: 30 * time.Second}

// Transport makes requests as id. It reads the certificates for each connection,
// since the host renews them.
func Transport(id nodefs.Identity) *http.Transport {
	return &http.Transport{
		ForceAttemptHTTP2: true, HTTP2: Pings, IdleConnTimeout: 30 * time.Second,
		DialTLSContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			own, err := tls.LoadX509KeyPair(id.File(), id.File())
			if err != nil {
				return nil, err
			}
			ca, err := os.ReadFile(nodefs.CACert)
			if err != nil {
				return nil, err
			}
			config := &tls.Config{Certificates: []tls.Certificate{own}, RootCAs: x509.NewCertPool(), NextProtos: []string{"h2"}}
			config.RootCAs.AppendCertsFromPEM(ca)
			return (&tls.Dialer{NetDialer: &net.Dialer{Timeout: connectTime}, Config: config}).DialContext(ctx, network, address)
		},
	}
}
