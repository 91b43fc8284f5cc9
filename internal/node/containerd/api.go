package containerd

import (
	"context"
	"errors"
	"os"

	"github.com/containerd/containerd/v2/defaults"
	"github.com/containerd/containerd/v2/pkg/sys"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/log"
	"github.com/containerd/plugin"
	"github.com/containerd/plugin/registry"
	"google.golang.org/grpc"
)

// apiServer serves containerd's API and CRI. It stands in for upstream's
// server, which takes no interceptors: they are how kelp adjusts what the
// kubelet asks for.
type apiServer struct {
	Address string `toml:"address"`
	grpc    *grpc.Server
}

func registerAPI(interceptors ...grpc.UnaryServerInterceptor) {
	registry.Register(&plugin.Registration{
		Type:     plugins.ServerPlugin,
		ID:       "grpc",
		Requires: []plugin.Type{plugins.GRPCPlugin},
		Config:   &apiServer{},
		InitFn: func(ic *plugin.InitContext) (any, error) {
			s := ic.Config.(*apiServer)
			s.grpc = grpc.NewServer(
				grpc.ChainUnaryInterceptor(interceptors...),
				grpc.MaxRecvMsgSize(defaults.DefaultMaxRecvMsgSize),
				grpc.MaxSendMsgSize(defaults.DefaultMaxSendMsgSize),
			)
			services, err := ic.GetByType(plugins.GRPCPlugin)
			if err != nil {
				return nil, err
			}
			for _, service := range services {
				if service, ok := service.(interface{ Register(*grpc.Server) error }); ok {
					if err := service.Register(s.grpc); err != nil {
						return nil, err
					}
				}
			}
			return s, nil
		},
	})
}

// Start begins to serve.
func (s *apiServer) Start(ctx context.Context) error {
	l, err := sys.GetLocalListener(s.Address, os.Geteuid(), os.Getegid())
	if err != nil {
		return err
	}
	go func() {
		if err := s.grpc.Serve(l); err != nil && !errors.Is(err, grpc.ErrServerStopped) {
			log.G(ctx).WithError(err).Error("serve containerd's API")
		}
	}()
	return nil
}

// Close ends every call.
func (s *apiServer) Close() error {
	s.grpc.Stop()
	return nil
}
