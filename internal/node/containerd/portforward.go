package containerd

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/containerd/log"
	"google.golang.org/grpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/cri-streaming/pkg/streaming"

	"kelp/internal/contract/config"
	"kelp/internal/node/runtime/gvisor"
)

// gvisorForwarder serves port-forward for gVisor's pods. Upstream connects in the
// pod's network namespace, where gVisor has no sockets: its network stack is its own.
type gvisorForwarder struct {
	// Runtime is nil, since the server is given no request but port-forward.
	streaming.Runtime
	sandboxes gvisor.Forwarder

	mu sync.Mutex
	// server is made at the first use.
	server streaming.Server
}

// intercept sends the kubelet to this server instead of upstream's.
func (f *gvisorForwarder) intercept(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	forward, ok := req.(*cri.PortForwardRequest)
	if !ok {
		return next(ctx, req)
	}
	service, ok := info.Server.(cri.RuntimeServiceServer)
	if !ok {
		return nil, errors.New("port-forward is served by an unknown kind of service")
	}
	answer, err := service.PodSandboxStatus(ctx, &cri.PodSandboxStatusRequest{PodSandboxId: forward.GetPodSandboxId()})
	sandbox := answer.GetStatus()
	// Upstream also says what is wrong with a sandbox.
	if err != nil || sandbox.GetRuntimeHandler() != config.GVisorHandler || sandbox.GetState() != cri.PodSandboxState_SANDBOX_READY {
		return next(ctx, req)
	}
	server, err := f.serve()
	if err != nil {
		return nil, err
	}
	return server.GetPortForward(&cri.PortForwardRequest{PodSandboxId: sandbox.GetId(), Port: forward.GetPort()})
}

func (f *gvisorForwarder) serve() (streaming.Server, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.server != nil {
		return f.server, nil
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	settings := streaming.DefaultConfig
	settings.Addr = listener.Addr().String()
	if f.server, err = streaming.NewServer(settings, f); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	server := &http.Server{Handler: f.server, ReadHeaderTimeout: time.Minute}
	go func() { log.L.WithError(server.Serve(listener)).Error("serve port-forward for gVisor") }()
	return f.server, nil
}

// PortForward implements streaming.Runtime.
func (f *gvisorForwarder) PortForward(_ context.Context, sandbox string, port int32, stream io.ReadWriteCloser) error {
	return f.sandboxes.Forward(sandbox, port, stream)
}
