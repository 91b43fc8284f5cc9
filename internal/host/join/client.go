package join

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"kelp/internal/sys/untrusted"
)

const (
	dialTime   = 5 * time.Second
	answerTime = time.Minute
	maxAnswer  = 16 << 20
)

// errUnreachable means that no control-plane node answered.
var errUnreachable = errors.New("cannot reach the cluster")

// client calls the API, at the first of its servers that answers.
type client struct {
	servers []netip.AddrPort
	bearer  string
	http    http.Client
}

// newClient trusts only the authorities ca, in DER. cert may be nil.
func newClient(servers []netip.AddrPort, ca []byte, cert *tls.Certificate) *client {
	roots := x509.NewCertPool()
	parsed, _ := x509.ParseCertificates(ca)
	for _, authority := range parsed {
		roots.AddCert(authority)
	}
	// Every API server has this name and no other node can get it, whatever
	// address its host has today.
	config := &tls.Config{RootCAs: roots, ServerName: "kubernetes"}
	if cert != nil {
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return cert, nil }
	}
	return &client{servers: servers, http: http.Client{
		Transport: &http.Transport{
			TLSClientConfig: config, DialContext: (&net.Dialer{Timeout: dialTime}).DialContext,
			TLSHandshakeTimeout: answerTime / 4, IdleConnTimeout: time.Second,
		},
		Timeout:       answerTime,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
}

// refusal is an answer other than success.
type refusal struct {
	code    int
	message string
}

func (r *refusal) Error() string { return r.message }

func refused(err error, code int) bool {
	r, ok := errors.AsType[*refusal](err)
	return ok && r.code == code
}

// call sends in and decodes the answer into out. Either may be nil.
func (c *client) call(ctx context.Context, method, path string, in, out any) error {
	var body []byte
	if in != nil {
		body, _ = json.Marshal(in)
	}
	var faults []string
	for i, server := range c.servers {
		err := c.callAt(ctx, server, method, path, body, out)
		if r, ok := errors.AsType[*refusal](err); err == nil || ok && r.code < http.StatusInternalServerError {
			c.servers = append([]netip.AddrPort{server}, append(c.servers[:i:i], c.servers[i+1:]...)...)
			return err
		} else if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		faults = append(faults, fmt.Sprintf("%s: %s", server, describe(err)))
	}
	if len(faults) == 0 {
		faults = append(faults, "no other control-plane node is known")
	}
	return fmt.Errorf("%w (%s)", errUnreachable, strings.Join(faults, "; "))
}

func (c *client) callAt(ctx context.Context, server netip.AddrPort, method, path string, body []byte, out any) error {
	req, err := http.NewRequestWithContext(ctx, method, "https://"+server.String()+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	req.Header.Set("Content-Type", "application/json")
	if method == http.MethodPatch {
		req.Header.Set("Content-Type", "application/merge-patch+json")
	}
	if c.bearer != "" {
		req.Header.Set("Authorization", "Bearer "+c.bearer)
	}
	answer, err := c.http.Do(req)
	if err != nil {
		return err
	}
	defer answer.Body.Close()
	content := json.NewDecoder(io.LimitReader(answer.Body, maxAnswer))
	if answer.StatusCode/100 != 2 {
		status := struct{ Message string }{answer.Status}
		_ = content.Decode(&status)
		return &refusal{answer.StatusCode, untrusted.Text(status.Message)}
	} else if out == nil {
		return nil
	}
	return content.Decode(out)
}

// describe says why a server is of no use, without the layers that Go adds.
func describe(err error) string {
	if _, ok := errors.AsType[x509.UnknownAuthorityError](err); ok {
		return "the server there belongs to another cluster"
	} else if timeout, ok := errors.AsType[net.Error](err); ok && timeout.Timeout() {
		return "no answer"
	}
	for inner := errors.Unwrap(err); inner != nil; inner = errors.Unwrap(err) {
		err = inner
	}
	return untrusted.Text(err.Error())
}

// until repeats try, ever less often, until it is done or fails.
func until(ctx context.Context, try func() (done bool, err error)) error {
	for pause := 10 * time.Millisecond; ; pause = min(pause*3/2, time.Second) {
		if done, err := try(); done || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pause):
		}
	}
}

// metadata is the part of an object's metadata that this package uses.
type metadata struct {
	Name              string            `json:"name,omitempty"`
	GenerateName      string            `json:"generateName,omitempty"`
	Annotations       map[string]string `json:"annotations,omitempty"`
	CreationTimestamp time.Time         `json:"creationTimestamp,omitzero"`
}
