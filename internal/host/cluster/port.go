package cluster

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"syscall"

	"kelp/internal/contract/config"
	"kelp/internal/host/state"
)

// kelp picks API ports from below the NodePorts and the kernel's ephemeral
// range, where nothing takes one by chance while the cluster is down.
const firstAPIPort, apiPorts = 20000, 10000

// choosePort sets the API's host port: the one asked for, or else the one of
// the last start if it is free, or else a new one.
func choosePort(r *state.Record, cfg config.Config, address hostAddress, p Progress) error {
	if address.IsValid() && cfg.MeshPort != 0 {
		if err := tryUDP(cfg.MeshPort); err != nil {
			return fmt.Errorf("meshPort: %w; choose another, or leave the setting out", err)
		}
	}
	tryPort := func(port uint16) error { return address.tryPorts(port, cfg) }
	if asked := cfg.APIServer.Port; asked != 0 {
		r.APIPort = asked
		switch err := tryPort(asked); {
		case errors.Is(err, syscall.EADDRINUSE):
			return fmt.Errorf("apiServer.port: port %d is in use; free it, choose another, or leave the setting out", asked)
		case errors.Is(err, syscall.EACCES):
			return fmt.Errorf("apiServer.port: the host does not let this user listen on port %d; choose one from 1024 up", asked)
		default:
			return err
		}
	}
	last := r.APIPort
	if last != 0 && tryPort(last) == nil {
		return nil
	}
	var err error
	for range 100 {
		r.APIPort = firstAPIPort + rand.N[uint16](apiPorts)
		if err = tryPort(r.APIPort); err == nil {
			if last != 0 {
				p.Note(fmt.Sprintf("the API's port %d is in use, so it moves to %d; copies of its kubeconfig are out of date", last, r.APIPort))
			}
			return nil
		}
	}
	return fmt.Errorf("find a port for the API: %w", err)
}
