package uplink

import (
	"fmt"
	"os"

	"kelp/internal/layout"
	"kelp/internal/net/gateway"
	"kelp/internal/net/inquiry"
	"kelp/internal/net/mesh"
	"kelp/internal/net/netns"
)

// addMesh opens the mesh's sockets here, so that a port that is taken fails the
// start, and stays this node's while the process restarts.
func (l *Link) addMesh(o Options, spec gateway.Spec, node *os.File) (err error) {
	var files mesh.Files
	if files.Wire, err = mesh.OpenWire(o.Mesh.Endpoint); err != nil {
		return err
	}
	l.closers = append(l.closers, files.Wire)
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
	if err != nil {
		return fmt.Errorf("set up the link to other nodes: %w", err)
	}
	l.closers = append(l.closers, files.Link)
	if files.Control, err = listenIn(o.Sockets, layout.MeshSocketName); err != nil {
		return fmt.Errorf("make the mesh's socket: %w", err)
	}
	l.closers = append(l.closers, files.Control)
	if l.meshStatus, files.Status, err = inquiry.Pair(); err != nil {
		return err
	}
	l.closers = append(l.closers, l.meshStatus, files.Status)
	command, err := mesh.Commands(mesh.Settings{Spec: spec, Mesh: *o.Mesh}, files)
	l.processes = append(l.processes, Process{"mesh", command})
	return err
}
