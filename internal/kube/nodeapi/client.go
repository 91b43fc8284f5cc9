package nodeapi

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/cert"

	"kelp/internal/kube/client"
	"kelp/internal/layout"
	"kelp/internal/member"
	"kelp/internal/plan"
)

const (
	// connectTime allows for a few handshakes of the mesh, which are 5 s apart.
	connectTime = 20 * time.Second
	maxAnswer   = 8 << 20
	maxError    = 2 << 10
)

// target is a node that a command acts on.
type target struct {
	name string
	addr netip.Addr
}

// choose finds the named nodes, or with no names all that n may reach.
func choose(ctx context.Context, n *plan.Node, names []string) ([]target, error) {
	known := map[string]netip.Addr{n.Name: n.IP()}
	others := slices.ContainsFunc(names, func(name string) bool { return name != n.Name })
	switch {
	case n.Foreign != nil && others:
		return nil, errors.New("in a cluster that is not kelp's, only this node's images are in reach")
	case n.Worker && others:
		return nil, fmt.Errorf("%s is a worker, and has no right to other nodes' images; run this on a control-plane node", n.Name)
	case !n.Worker && n.Member != nil && (others || len(names) == 0):
		if err := addMembers(ctx, n, known); err != nil {
			return nil, fmt.Errorf("list the nodes (--node %s needs no list): %w", n.Name, err)
		}
	}
	all := slices.Sorted(maps.Keys(known))
	if len(names) == 0 {
		names = all
	}
	var targets []target
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		addr, ok := known[name]
		if !ok {
			return nil, fmt.Errorf("the cluster has no node %q; it has %s", name, strings.Join(all, ", "))
		}
		targets = append(targets, target{name, addr})
	}
	return targets, nil
}

// addMembers takes each address from the node's index, which it cannot change.
func addMembers(ctx context.Context, n *plan.Node, known map[string]netip.Addr) error {
	api, err := client.New(layout.Admin)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	nodes, err := api.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, node := range nodes.Items {
		if m, ok := member.FromNode(node.Name, node.Annotations); ok {
			known[m.Name] = n.Addresses.IPv4.Node(m.Index)
		}
	}
	return nil
}

// call makes one request about images, as the admin.
func (t target) call(ctx context.Context, method string, body io.Reader, answer any) error {
	transport, err := adminTransport()
	if err != nil {
		return err
	}
	defer transport.CloseIdleConnections()
	request, err := http.NewRequestWithContext(ctx, method, "https://"+netip.AddrPortFrom(t.addr, layout.NodeAPIPort).String()+imagesPath, body)
	if err != nil {
		return err
	}
	// Not through a Client, which would follow the node's redirects.
	response, err := transport.RoundTrip(request)
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "dial" {
		return fmt.Errorf("it is down or out of reach (%w)", op.Err)
	} else if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		text, _ := io.ReadAll(io.LimitReader(response.Body, maxError))
		return errors.New(cmp.Or(strings.TrimSpace(string(text)), response.Status))
	}
	if err := json.NewDecoder(io.LimitReader(response.Body, maxAnswer)).Decode(answer); err != nil {
		return fmt.Errorf("read its answer: %w", err)
	}
	return nil
}

func adminTransport() (*http.Transport, error) {
	admin, err := tls.LoadX509KeyPair(layout.Admin.File(), layout.Admin.File())
	if err != nil {
		return nil, err
	}
	roots, err := cert.NewPool(layout.CACert)
	if err != nil {
		return nil, err
	}
	return &http.Transport{
		DialContext:       (&net.Dialer{Timeout: connectTime}).DialContext,
		TLSClientConfig:   &tls.Config{Certificates: []tls.Certificate{admin}, RootCAs: roots},
		ForceAttemptHTTP2: true, HTTP2: pings, TLSHandshakeTimeout: time.Minute,
	}, nil
}
