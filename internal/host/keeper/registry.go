package keeper

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync/atomic"
	"syscall"

	"kelp/internal/contract/plan"
	"kelp/internal/host/images"
	"kelp/internal/host/localregistry"
	"kelp/internal/host/net/inbound"
)

// registry is the cluster's registry, as a part that follows the settings.
type registry struct {
	// port is 0 while it is off.
	port   uint16
	stop   func()
	owners *inbound.Owners
	// mirrors is nil while it is off, and where no other host can join.
	mirrors atomic.Pointer[localregistry.Mirrors]
}

// changeRegistry is called for one change at a time.
func (k *keeper) changeRegistry(c plan.Change) error {
	wanted, r := c.Settings.Config.Registry, &k.registry
	if !wanted.Enabled || k.launch.Plan.Role.IsWorker() {
		wanted.Port = 0
	}
	if wanted.Port == r.port {
		return nil
	}
	listeners, err := k.listenForOwner(wanted.Port)
	closeAll := func() {
		for _, l := range listeners {
			l.Close()
		}
	}
	if errors.Is(err, syscall.EADDRINUSE) {
		err = fmt.Errorf("port %d is in use; free it, or choose another", wanted.Port)
	}
	if err != nil {
		return fmt.Errorf("registry.port: %w", err)
	} else if c.Step == plan.Check {
		closeAll()
		return nil
	}
	if r.stop != nil {
		r.stop()
	}
	server := &localregistry.Server{Images: k.launch.Cluster.Registry(), OnTag: func(name string) { k.forgetImage(wanted.Host() + "/" + name) }}
	_ = server.Images.Tidy() // What stays costs only space.
	ctx, cancel := context.WithCancel(context.Background())
	r.port, r.stop = wanted.Port, func() { cancel(); server.Close() }
	if wanted.Port != 0 && k.launch.Plan.Shared() {
		k.startMirrors(ctx)
	}
	for _, l := range listeners {
		go func() {
			if err := images.Serve(ctx, l, server); err != nil {
				k.end(fmt.Errorf("serve the registry: %w", err))
			}
		}()
	}
	return nil
}

// listenForOwner takes a port of localhost. Port 0 is none.
func (k *keeper) listenForOwner(port uint16) ([]net.Listener, error) {
	if port == 0 {
		return nil, nil
	}
	if r := &k.registry; r.owners == nil && k.launch.AdmitRoot {
		r.owners = inbound.NewOwners(os.NewFile(fdRegistryOwners, "owners"), k.ownerAndRoot()...)
	} else if r.owners == nil {
		socket, err := inbound.OwnersSocket()
		if err != nil {
			return nil, err
		}
		r.owners = inbound.NewOwners(socket, uint32(os.Geteuid()))
	}
	return k.registry.owners.ListenLocalhost(port)
}

// ownerAndRoot are the users of a cluster that root has started, as the host numbers them.
func (k *keeper) ownerAndRoot() []uint32 { return []uint32{0, k.launch.Record.Node.IDs.UIDs[0].Start} }
