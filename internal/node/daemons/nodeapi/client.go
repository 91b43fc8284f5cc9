package nodeapi

import (
	"cmp"
	"context"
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

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/component/client"
	"kelp/internal/node/daemons/nodeapi/nodetls"
)

const (
	maxAnswer = 8 << 20
	maxError  = 2 << 10
	// awayTime is how long a node that counts as away has to prove that wrong.
	awayTime = 2 * time.Second
)

// target is a node that a command acts on.
type target struct {
	name string
	addr netip.Addr
	// away is set if it has stopped, or the cluster has not heard from it lately.
	away bool
	// hasRegistry is set if it has a copy of the cluster's registry.
	hasRegistry bool
}

// choose finds the named nodes, or with no names all that n may reach.
func choose(ctx context.Context, n *plan.Node, names []string) ([]target, error) {
	known := map[string]target{n.Name: {name: n.Name, addr: n.IP()}}
	others := slices.ContainsFunc(names, func(name string) bool { return name != n.Name })
	switch {
	case n.Role.IsMixed() && others:
		return nil, errors.New("in a cluster that is not kelp's, only this node's images are in reach")
	case n.Role.IsWorker() && others:
		return nil, fmt.Errorf("%s is a worker, and has no right to other nodes' images; run this on a control-plane node", n.Name)
	case !n.Role.IsWorker() && n.Member != nil && (others || len(names) == 0):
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
		node, ok := known[name]
		if !ok {
			return nil, fmt.Errorf("the cluster has no node %q; it has %s", name, strings.Join(all, ", "))
		}
		targets = append(targets, node)
	}
	return targets, nil
}

// addMembers takes each address from the node's index, which it cannot change.
func addMembers(ctx context.Context, n *plan.Node, known map[string]target) error {
	api, err := client.New(nodefs.Admin)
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
			known[m.Name] = target{m.Name, n.Addresses.IPv4.Node(m.Index), isAway(&node) || isMarkedAbsent(&node), m.ControlPlane() && node.Annotations[RegistryAnnotation] != ""}
		}
	}
	return nil
}

// request makes one request as the admin.
func (t target) request(ctx context.Context, method, path string, body io.Reader, answer any) error {
	transport := nodetls.Transport(nodefs.Admin)
	defer transport.CloseIdleConnections()
	return t.decode(ctx, transport, method, path, body, answer)
}

func (t target) decode(ctx context.Context, transport http.RoundTripper, method, path string, body io.Reader, answer any) error {
	response, err := t.open(ctx, transport, method, path, body)
	if err != nil {
		return err
	}
	defer response.Close()
	if err := json.NewDecoder(io.LimitReader(response, maxAnswer)).Decode(answer); err != nil {
		return fmt.Errorf("read its answer: %w", err)
	}
	return nil
}

var (
	errUnreachable = errors.New("it is down or out of reach")
	errOlder       = errors.New("it runs an older kelp, which cannot do this")
)

func (t target) open(ctx context.Context, transport http.RoundTripper, method, path string, body io.Reader) (io.ReadCloser, error) {
	response, err := t.call(ctx, transport, method, path, body)
	if err != nil {
		return nil, err
	}
	return response.Body, nil
}

// call returns only an answer that is OK.
func (t target) call(ctx context.Context, transport http.RoundTripper, method, path string, body io.Reader) (*http.Response, error) {
	address := netip.AddrPortFrom(t.addr, nodefs.NodeAPIPort).String()
	if t.away {
		conn, err := (&net.Dialer{Timeout: awayTime}).DialContext(ctx, "tcp", address)
		if err != nil {
			return nil, errUnreachable
		}
		conn.Close()
	}
	request, err := http.NewRequestWithContext(ctx, method, "https://"+address+path, body)
	if err != nil {
		return nil, err
	}
	// Not through a Client, which would follow the node's redirects.
	response, err := transport.RoundTrip(request)
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "dial" {
		return nil, fmt.Errorf("%w (%w)", errUnreachable, op.Err)
	} else if err != nil {
		return nil, err
	} else if response.StatusCode == http.StatusOK {
		return response, nil
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusNotFound || response.StatusCode == http.StatusMethodNotAllowed {
		return nil, errOlder
	}
	text, _ := io.ReadAll(io.LimitReader(response.Body, maxError))
	return nil, errors.New(cmp.Or(strings.TrimSpace(string(text)), response.Status))
}

func isAway(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionUnknown
	})
}

func isMarkedAbsent(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == member.AbsentTaint })
}
