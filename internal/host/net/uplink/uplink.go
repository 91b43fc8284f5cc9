// Package uplink connects a node to the host's network. The keeper calls it
// once: it builds the gateway, chooses a driver, and names the processes that
// must then be kept running.
package uplink

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"sync"
	"sync/atomic"

	"kelp/internal/contract/config"
	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/contract/registries"
	"kelp/internal/host/net/access"
	"kelp/internal/host/net/agent"
	"kelp/internal/host/net/direct"
	"kelp/internal/host/net/hostaddr"
	"kelp/internal/host/net/mesh"
	"kelp/internal/host/net/transit"
	"kelp/internal/host/state"
	"kelp/internal/sys/netns"
	"kelp/internal/sys/unixsock"
	"kelp/internal/sys/wire"
)

// Options say what to connect.
type Options struct {
	// NodePID is the host's PID of a process in the node's network namespace,
	// which must be empty.
	NodePID int
	Plan    *plan.Node
	// Settings are the first; see Link.Change.
	Settings plan.Settings
	// Folder is the node's in the state folder.
	Folder state.Cluster
	// APIPort is the port on the host's loopback that leads to the API server.
	APIPort uint16
	// Mesh is set for a node that others can join, or that has joined.
	Mesh *member.Mesh
	// Sockets is the folder that the node sees as nodefs.Sockets.
	Sockets *os.File
	// Outside is the file that the function Outside gave the keeper's parent.
	Outside *os.File
	// Owners, if set, is an inbound.OwnersSocket from outside the user namespace. Admitted
	// are then the host's users who may use the ports on loopback.
	Owners   *os.File
	Admitted []uint32
}

// Process is a program to keep running.
type Process struct {
	Name string
	// Command makes the command for one start.
	Command func() *exec.Cmd
	// Await, if set, returns once the program works. Any other reports that itself,
	// through package ready.
	Await func(context.Context) error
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
	// status and changes lead to the agent, and settings are those of its next start.
	status, changes *os.File
	settings        atomic.Pointer[plan.Settings]
	closers         []io.Closer
	gateway         *transit.Gateway
	policy          *access.Policy
	host            *hostaddr.Checker

	// seal is set if pods can have direct sockets.
	seal direct.Seal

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
	return connect(ctx, o, (*transit.Gateway).Intercept)
}

func connect(ctx context.Context, o Options, intercept func(*transit.Gateway) error) (_ *Link, err error) {
	node, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", o.NodePID))
	if err != nil {
		return nil, fmt.Errorf("open the node's network namespace: %w", err)
	}
	defer node.Close()
	l := &Link{driver: o.Plan.Config.Network.Driver}
	spec := transit.Spec{Addresses: o.Plan.Addresses, Index: o.Plan.Index}
	if spec.IPv6, err = transit.HasIPv6(node); err != nil {
		return nil, err
	}
	if spec.Addresses.DualStack && !spec.IPv6 {
		return nil, errors.New("network.dualStack needs IPv6, which this kernel has turned off")
	}
	if l.gateway, err = transit.New(spec, node); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			l.Close()
		}
	}()
	l.policy = access.New(spec.Addresses, o.Settings.Config.Network)
	if l.host, err = hostaddr.NewChecker(); err != nil {
		return nil, err
	}
	l.closers = append(l.closers, l.host)
	if err := l.attachDriver(ctx, o, spec, intercept); err != nil {
		return nil, err
	}
	if o.Plan.Config.Network.DirectSockets {
		l.chooseSeal(o)
	}
	if err := l.addAgent(o, spec, node); err != nil {
		return nil, err
	}
	if o.Mesh != nil {
		if err := l.addMesh(o, spec, node); err != nil {
			return nil, err
		}
	}
	return l, nil
}

func (l *Link) addAgent(o Options, spec transit.Spec, node *os.File) (err error) {
	files := agent.Files{Gateway: l.gateway.Namespace(), NodeSockets: o.Sockets, Owners: o.Owners}
	if l.seal != "" {
		if files.Direct, err = l.directAgentFiles(o, node); err != nil {
			return err
		}
	}
	if files.Control, err = listenIn(o.Sockets, nodefs.AgentSocketName); err != nil {
		return fmt.Errorf("make the agent's socket: %w", err)
	}
	l.closers = append(l.closers, files.Control)
	if l.status, files.Status, err = wire.Socketpair(); err != nil {
		return err
	}
	l.closers = append(l.closers, l.status, files.Status)
	if l.changes, files.Changes, err = wire.Socketpair(); err != nil {
		return err
	}
	l.closers = append(l.closers, l.changes, files.Changes)
	l.settings.Store(new(forAgent(o.Settings)))
	options := agent.Options{
		Spec: spec, Intercept: l.driver == config.DriverBuiltin, APIPort: o.APIPort, Mixed: o.Plan.Mixed, Admitted: o.Admitted, Direct: l.seal,
		Node: o.Plan.Name, Cluster: o.Plan.Cluster, Folder: o.Folder, Siblings: o.Plan.Role.IsSibling() || o.Plan.Config.Nodes.Count > 1,
		ControlPlane: !o.Plan.Role.IsWorker(),
	}
	if o.Plan.Member != nil {
		options.JoinAddress = o.Plan.Member.API
	}
	l.processes = append(l.processes, Process{Name: "agent", Command: func() *exec.Cmd {
		options.Settings = *l.settings.Load()
		return agent.Command(options, files)
	}})
	return nil
}

// forAgent leaves out the logins, which a process that faces the network need not have.
func forAgent(s plan.Settings) plan.Settings {
	s.Config.Images, s.Registries = config.Images{}, registries.Settings{}
	return s
}

// Change passes a change of the settings to the agent. If an Apply fails, the
// caller must follow it with a Revert.
func (l *Link) Change(ctx context.Context, c plan.Change) (plan.Ack, error) {
	if c.Settings = forAgent(c.Settings); c.Step != plan.Check {
		l.settings.Store(&c.Settings)
		l.policy.Update(c.Settings.Config.Network)
	}
	conn, err := wire.Dial(l.changes)
	if err != nil {
		return plan.Ack{}, err
	}
	return plan.ChangeCall.Do(ctx, conn, c)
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

// ClosedOnHost reports whether the node is kept from a TCP port only because it is the host's own.
func (l *Link) ClosedOnHost(to netip.AddrPort) bool {
	a := to.Addr()
	return l.policy.Allows(a) && !slices.Contains(l.policy.HostPorts(), to.Port()) && !slices.Contains(l.policy.OpenAddresses(), a) && l.host.Has(a)
}

// Driver names the driver in use.
func (l *Link) Driver() string { return string(l.driver) }

// Notes say what a fallback costs.
func (l *Link) Notes() []string { return l.notes }

// Processes lists what to keep running, in the order to start it.
func (l *Link) Processes() []Process { return l.processes }

// Status asks the processes for their state.
func (l *Link) Status(ctx context.Context) (s Status, err error) {
	if s.Status, err = receive(ctx, l.status, agent.StatusFormat); err != nil {
		return s, fmt.Errorf("the network agent does not answer: %w", err)
	}
	if l.meshStatus != nil {
		if s.Peers, err = receive(ctx, l.meshStatus, mesh.StatusFormat); err != nil {
			return s, fmt.Errorf("the mesh does not answer: %w", err)
		}
	}
	return s, nil
}

// receive reads the answer of a process for which a connection is the question.
func receive[T any](ctx context.Context, process *os.File, format wire.Format[T]) (answer T, _ error) {
	conn, err := wire.Dial(process)
	if err != nil {
		return answer, err
	}
	return format.Receive(ctx, conn)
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
