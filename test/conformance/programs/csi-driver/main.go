// Command csi-driver runs the mock CSI driver of upstream's tests on a node. That
// driver mounts nothing, so this one also binds a folder of /data to each volume.
package main

import (
	"context"
	"errors"
	"log"
	"net"
	"os"
	"path/filepath"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
	"k8s.io/kubernetes/test/e2e/storage/drivers/csi-test/mock/service"
)

const socket = "/var/lib/kubelet/plugins_registry/" + service.Name + ".sock"

type driver struct {
	service.Service
	registration.UnimplementedRegistrationServer
}

func main() {
	_ = os.Remove(socket) // An earlier run may have left it.
	listener, err := net.Listen("unix", socket)
	if err != nil {
		log.Fatal(err)
	}
	d, server := driver{Service: service.New(service.Config{DriverName: service.Name, DisableAttach: true})}, grpc.NewServer()
	csi.RegisterIdentityServer(server, d)
	csi.RegisterNodeServer(server, d)
	registration.RegisterRegistrationServer(server, d)
	log.Fatal(server.Serve(listener))
}

func (driver) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: service.Name, SupportedVersions: []string{"1.0.0"}}, nil
}

func (driver) NotifyRegistrationStatus(_ context.Context, s *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	log.Print(s)
	return &registration.RegistrationStatusResponse{}, nil
}

func (d driver) NodePublishVolume(ctx context.Context, r *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	answer, err := d.Service.NodePublishVolume(ctx, r)
	if err != nil {
		return nil, err
	}
	_ = unix.Unmount(r.TargetPath, 0) // The call may be a repeat.
	source := filepath.Join("/data", filepath.Base(r.VolumeId))
	return answer, errors.Join(os.MkdirAll(source, 0o755), unix.Mount(source, r.TargetPath, "", unix.MS_BIND, ""))
}

func (d driver) NodeUnpublishVolume(ctx context.Context, r *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	if err := unix.Unmount(r.TargetPath, 0); err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOENT) {
		return nil, err
	}
	return d.Service.NodeUnpublishVolume(ctx, r)
}
