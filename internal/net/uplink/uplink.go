// Package uplink connects a node to the host's network. The keeper calls it
// once: it builds the gateway, chooses a driver, and names the processes that
// must then be kept running.
package uplink

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"sync"

	"kelp/internal/config"
	"kelp/internal/layout"
	"kelp/internal/member"
	"kelp/internal/net/agent"
	"kelp/internal/net/gateway"
	"kelp/internal/net/inquiry"
	"kelp/internal/net/mesh"
	"kelp/internal/net/netns"
	"kelp/internal/plan"
	"kelp/internal/unixsock"
)

// Options say what to connect.
type Options struct {
	// NodePID is the host's PID of a process in the node's network namespace,
	// which must be empty.
	NodePID int
	Plan    *plan.Node
	// APIPort is the port on the host's loopback that leads to the API server.
	APIPort uint16
	// Mesh is set for a node that others can join, or that has joined.
	Mesh *member.Mesh
	// Sockets is the folder that the node sees as layout.Sockets.
	Sockets *os.File
	// Outside is the file that the function Outside gave the keeper's parent.
	Outside *os.File
}

// Process is a program to keep running.
type Process struct {
	Name string
	// Command makes the command for one start.
	Command func() *exec.Cmd
}

// Status is the state of the published ports, of the flows, and of the ways to
// other nodes.
type Status struct {
	agent.Status
	Peers []mesh.Peer
}

// Link is a node's connection to the host.
type Link struct {
	driver    config.Driver
	notes     []string
	processes []Process
	status    *os.File
	closers   []io.Closer
	gateway   *gateway.Gateway

	// These are for a node with a mesh.
	meshSide   *netns.Thread
	meshStatus *os.File

	// These are for a driver with a lease on its address.
	stopRenewing context.CancelFunc
	renewing     sync.WaitGroup
}

// Connect must be called as root of the user namespace that the node's is
// nested in, from the host's network namespace. Until Close it holds a thread,
// and the kernel sends a child its parent-death signal when the thread that
// started it ends: so call Close once the children are gone.
func Connect(ctx context.Context, o Options) (*Link, error) {
	return connect(ctx, o, (*gateway.Gateway).Intercept)
}

func connect(ctx context.Context, o Options, intercept func(*gateway.Gateway) error) (_ *Link, err error) {
	node, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", o.NodePID))
	if err != nil {
		return nil, fmt.Errorf("open the node's network namespace: %w", err)
	}
	defer node.Close()
	l := &Link{driver: o.Plan.Config.Network.Driver}
	spec := gateway.Spec{Addresses: o.Plan.Addresses, Index: o.Plan.Index, IPv6: gateway.KernelHasIPv6()}
	if spec.Addresses.DualStack && !spec.IPv6 {
		return nil, errors.New("network.dualStack needs IPv6, which this kernel has turned off")
	}
	if l.gateway, err = gateway.New(spec, node); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			l.Close()
		}
	}()
	if err := l.attachDriver(ctx, o, spec, intercept); err != nil {
		return nil, err
	}
	if err := l.addAgent(o, spec); err != nil {
		return nil, err
	}
	if o.Mesh != nil {
		if err := l.addMesh(o, spec, node); err != nil {
			return nil, err
		}
	}
	return l, nil
}

func (l *Link) addAgent(o Options, spec gateway.Spec) (err error) {
	files := agent.Files{Gateway: l.gateway.Namespace()}
	if files.Control, err = listenIn(o.Sockets, layout.AgentSocketName); err != nil {
		return fmt.Errorf("make the agent's socket: %w", err)
	}
	l.closers = append(l.closers, files.Control)
	if l.status, files.Status, err = inquiry.Pair(); err != nil {
		return err
	}
	l.closers = append(l.closers, l.status, files.Status)
	settings := agent.Settings{Spec: spec, Intercept: l.driver == config.DriverBuiltin, Network: o.Plan.Config.Network, APIPort: o.APIPort, Foreign: o.Plan.Foreign}
	if o.Plan.Member != nil {
		settings.JoinAddress = o.Plan.Member.API
	}
	command, err := agent.Commands(settings, files)
	l.processes = append(l.processes, Process{"agent", command})
	return err
}

// listenIn makes a socket in a folder that the node can write to. Neither
// unlink nor bind follows a link that is planted at the name.
func listenIn(dir *os.File, name string) (*os.File, error) {
	l, err := unixsock.Listen(dir, name)
	if err != nil {
		return nil, err
	}
	defer l.Close()
	return l.File()
}

// MTU is the MTU of the node's eth0.
func (*Link) MTU() int { return gateway.MaxMTU }

// Driver names the driver in use.
func (l *Link) Driver() string { return string(l.driver) }

// Notes say what a fallback costs.
func (l *Link) Notes() []string { return l.notes }

// Processes lists what to keep running, in the order to start it. Only the one
// named "agent" reports when it is ready.
func (l *Link) Processes() []Process { return l.processes }

// Status asks the processes for their state.
func (l *Link) Status(ctx context.Context) (s Status, err error) {
	if s.Status, err = inquiry.Ask[agent.Status](ctx, l.status); err != nil {
		return s, fmt.Errorf("the network agent does not answer: %w", err)
	}
	if l.meshStatus != nil {
		if s.Peers, err = inquiry.Ask[[]mesh.Peer](ctx, l.meshStatus); err != nil {
			return s, fmt.Errorf("the mesh does not answer: %w", err)
		}
	}
	return s, nil
}

// Close lets go of the gateway, which ends with the last process that uses it.
func (l *Link) Close() {
	if l.stopRenewing != nil {
		l.stopRenewing()
		l.renewing.Wait()
	}
	for _, c := range slices.Backward(l.closers) {
		c.Close()
	}
	if l.meshSide != nil {
		l.meshSide.Close()
	}
	l.gateway.Close()
}
