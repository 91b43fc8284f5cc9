// Package devices offers the config's devices to the kubelet, as a device
// plugin for each kind. A pod asks for one as the resource VENDOR/CLASS, and
// containerd applies the device's spec.
package devices

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
)

// Kinds holds devices by their VENDOR/CLASS.
type Kinds map[string][]*api.Device

// Group sorts devices, each named VENDOR/CLASS=NAME, into their kinds.
func Group(names []string) Kinds {
	kinds := Kinds{}
	for _, name := range names {
		kind, id, _ := strings.Cut(name, "=")
		kinds[kind] = append(kinds[kind], &api.Device{ID: id, Health: api.Healthy})
	}
	return kinds
}

// Offer registers the devices with a kubelet that listens, and serves them until
// ctx ends. The kubelet is in this process, so it cannot restart and forget them.
func (k Kinds) Offer(ctx context.Context) error {
	count := 0
	for kind, devices := range k {
		count++
		socket := fmt.Sprintf("%s/devices-%d.sock", nodefs.Run, count)
		if err := (&plugin{kind: kind, devices: devices}).serve(ctx, socket); err != nil {
			return fmt.Errorf("offer %s to the kubelet: %w", kind, err)
		}
	}
	return nil
}

type plugin struct {
	api.UnimplementedDevicePluginServer
	kind    string
	devices []*api.Device
}

// serve listens outside the kubelet's folder, which the kubelet empties as it starts.
func (p *plugin) serve(ctx context.Context, socket string) error {
	_ = os.Remove(socket) // An earlier process may have left it.
	listener, err := net.Listen("unix", socket)
	if err != nil {
		return err
	}
	server := grpc.NewServer()
	api.RegisterDevicePluginServer(server, p)
	context.AfterFunc(ctx, server.Stop)
	go server.Serve(listener) //nolint:errcheck // It ends with Stop.
	return p.register(ctx, socket)
}

func (p *plugin) register(ctx context.Context, socket string) error {
	endpoint, err := filepath.Rel(api.DevicePluginPath, socket)
	if err != nil {
		return err
	}
	conn, err := grpc.NewClient("unix://"+api.KubeletSocket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = api.NewRegistrationClient(conn).Register(ctx, &api.RegisterRequest{Version: api.Version, Endpoint: endpoint, ResourceName: p.kind})
	return err
}

// GetDevicePluginOptions asks for none of the optional calls.
func (p *plugin) GetDevicePluginOptions(context.Context, *api.Empty) (*api.DevicePluginOptions, error) {
	return &api.DevicePluginOptions{}, nil
}

// ListAndWatch sends the devices, which never change.
func (p *plugin) ListAndWatch(_ *api.Empty, stream grpc.ServerStreamingServer[api.ListAndWatchResponse]) error {
	if err := stream.Send(&api.ListAndWatchResponse{Devices: p.devices}); err != nil {
		return err
	}
	<-stream.Context().Done()
	return nil
}

// Allocate names the devices that the kubelet chose as CDI does.
func (p *plugin) Allocate(_ context.Context, r *api.AllocateRequest) (*api.AllocateResponse, error) {
	var all api.AllocateResponse
	for _, container := range r.ContainerRequests {
		var one api.ContainerAllocateResponse
		for _, id := range container.DevicesIds {
			id, _, _ = strings.Cut(id, config.UnitSeparator)
			one.CdiDevices = append(one.CdiDevices, &api.CDIDevice{Name: p.kind + "=" + id})
		}
		all.ContainerResponses = append(all.ContainerResponses, &one)
	}
	return &all, nil
}
