package containerd

import (
	"context"
	"net/http"
	"os"

	"github.com/containerd/containerd/v2/pkg/sys"
	"github.com/containerd/log"
	grpcmetrics "github.com/grpc-ecosystem/go-grpc-middleware/providers/prometheus"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/grpc"

	"kelp/internal/contract/nodefs"
)

// serveMetrics stands in for upstream's listener, which is TCP and open to all.
// The interceptor counts the API's calls.
func serveMetrics(ctx context.Context) (grpc.UnaryServerInterceptor, error) {
	calls := grpcmetrics.NewServerMetrics()
	if err := prometheus.Register(calls); err != nil {
		return nil, err
	}
	l, err := sys.GetLocalListener(nodefs.ContainerdMetricsSocket, os.Geteuid(), os.Getegid())
	if err != nil {
		return nil, err
	}
	go func() { log.G(ctx).WithError(http.Serve(l, promhttp.Handler())).Error("serve containerd's metrics") }()
	return calls.UnaryServerInterceptor(), nil
}
