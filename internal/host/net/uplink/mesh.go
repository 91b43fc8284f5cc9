package uplink

import (
	"fmt"
	"os"

	"kelp/internal/contract/nodefs"
	"kelp/internal/host/net/mesh"
	"kelp/internal/host/net/transit"
	"kelp/internal/sys/netns"
	"kelp/internal/sys/wire"
)

// addMesh opens the mesh's sockets here, so that a port that is taken fails the
// start, and stays this node's while the process restarts.
func (l *Link) addMesh(o Options, spec transit.Spec, node *os.File) (err error) {
	var files mesh.Files
	if files.UDP, err = mesh.OpenUDP(o.Mesh.Endpoint); err != nil {
		return err
	}
	l.closers = append(l.closers, files.UDP)
	if l.meshSide, err = netns.New(); err != nil {
		return err
	}
	index, err := spec.LinkMesh(l.meshSide, node)
	if err == nil {
		err = l.meshSide.Do(func() (err error) {
			files.Link, err = mesh.OpenLink(index)
			return err
		})
	}
	if err == nil {
		err = l.gateway.FitMesh()
	}
	if err != nil {
		return fmt.Errorf("set up the link to other nodes: %w", err)
	}
	l.closers = append(l.closers, files.Link)
	if files.Control, err = listenIn(o.Sockets, nodefs.MeshSocketName); err != nil {
		return fmt.Errorf("make the mesh's socket: %w", err)
	}
	l.closers = append(l.closers, files.Control)
	if l.meshStatus, files.Status, err = wire.Socketpair(); err != nil {
		return err
	}
	l.closers = append(l.closers, l.meshStatus, files.Status)
	if l.seal != "" {
		if files.Direct, err = l.directMeshFiles(o); err != nil {
			return err
		}
	}
	l.processes = append(l.processes, Process{Name: "mesh", Command: mesh.Commands(mesh.Settings{Spec: spec, Mesh: *o.Mesh, Direct: l.seal}, files)})
	return nil
}
