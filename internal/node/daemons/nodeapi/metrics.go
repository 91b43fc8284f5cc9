package nodeapi

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
)

// metrics has a handler for each component that uses Prometheus's default
// registry, which no Kubernetes component serves.
func metrics(n *plan.Node) map[string]http.Handler {
	handlers := map[string]http.Handler{
		"coredns":    only(prometheus.DefaultGatherer, "coredns_"),
		"containerd": only(atSocket(nodefs.ContainerdMetricsSocket), "containerd_", "grpc_server_", "go_", "process_"),
	}
	if !n.Role.IsWorker() {
		handlers["etcd"] = only(atSocket(nodefs.EtcdSocket), "etcd_", "grpc_server_", "os_fd_")
	}
	return handlers
}

// only serves the metrics with these prefixes. The components are one program,
// so each process also has those of the others, at zero.
func only(source prometheus.Gatherer, prefixes ...string) http.Handler {
	return promhttp.HandlerFor(prometheus.GathererFunc(func() ([]*dto.MetricFamily, error) {
		families, err := source.Gather()
		return slices.DeleteFunc(families, func(f *dto.MetricFamily) bool {
			return !slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(f.GetName(), prefix) })
		}), err
	}), promhttp.HandlerOpts{})
}

// atSocket reads another process's metrics.
func atSocket(path string) prometheus.GathererFunc {
	client := &http.Client{Timeout: time.Minute, Transport: &http.Transport{
		DisableKeepAlives: true, DisableCompression: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", path)
		},
	}}
	return func() (families []*dto.MetricFamily, _ error) {
		request, err := http.NewRequest(http.MethodGet, "http://localhost/metrics", nil)
		if err != nil {
			return nil, err
		}
		request.Header.Set("Accept", string(expfmt.NewFormat(expfmt.TypeProtoDelim)))
		response, err := client.Do(request)
		if err != nil {
			return nil, err
		}
		defer response.Body.Close()
		if response.StatusCode != http.StatusOK {
			return nil, fmt.Errorf("%s: %s", path, response.Status)
		}
		decoder := expfmt.NewDecoder(response.Body, expfmt.ResponseFormat(response.Header))
		for {
			family := &dto.MetricFamily{}
			if err := decoder.Decode(family); errors.Is(err, io.EOF) {
				return families, nil
			} else if err != nil {
				return nil, fmt.Errorf("%s: %w", path, err)
			}
			families = append(families, family)
		}
	}
}
