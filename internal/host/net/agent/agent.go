// Package agent is the process that holds the host's sockets for a node. It
// keeps no state that matters: if it dies, open connections are reset, pods
// keep running, and its successor carries on.
package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/mixed"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/contract/ports"
	"kelp/internal/host/net/access"
	"kelp/internal/host/net/direct"
	"kelp/internal/host/net/dns"
	"kelp/internal/host/net/inbound"
	"kelp/internal/host/net/outbound"
	"kelp/internal/host/net/poll"
	"kelp/internal/host/net/quota"
	"kelp/internal/host/net/refusal"
	"kelp/internal/host/net/relay"
	"kelp/internal/host/net/transit"
	"kelp/internal/host/state"
	"kelp/internal/sys/netns"
	"kelp/internal/sys/ready"
	"kelp/internal/sys/wire"
)

// Entry is the argument that makes the kelp program run Main.
const Entry = "internal-agent"

// maxBulkLoops is how many cores heavy streams may use.
const maxBulkLoops = 4

// Options are what the keeper tells the agent at its start.
type Options struct {
	Spec transit.Spec
	// Intercept is set for the built-in driver.
	Intercept bool
	// Settings are the newest. Later ones come as changes.
	Settings plan.Settings
	APIPort  uint16
	// ControlPlane is set if the node has an API server of its own.
	ControlPlane bool
	// JoinAddress is where other hosts reach the API, if they may.
	JoinAddress netip.AddrPort
	// Mixed is set for a node of a cluster that is not kelp's, which has no API here.
	Mixed *mixed.Node
	// Node and Cluster are their names, and Folder is the node's place among the user's others.
	Node, Cluster string
	Folder        state.Cluster
	// Siblings is set if the cluster has further nodes on this host.
	Siblings bool
	// Direct goes with Files.Direct.
	Direct direct.Seal
	// Admitted, if set, are the users who may use the ports on loopback, as Files.Owners numbers them.
	Admitted []uint32
}

// Status is the agent's state.
type Status struct {
	Ports []ports.Result `json:"ports"`
	Flows quota.Usage    `json:"flows"`
	// Refusals are those of Flows.Refused that a rule caused, and not a limit.
	Refusals []refusal.Count `json:"refusals"`
}

// The formats of what the keeper and the agent say to each other.
var (
	optionsFormat = wire.Format[Options]{MaxBytes: 16 << 20}
	StatusFormat  = wire.Format[Status]{MaxBytes: 16 << 20}
)

// Files are what the keeper holds open for one agent after another.
type Files struct {
	// Gateway is the namespace, and Control the listener for the node. Status and
	// Changes are the child's ends of a wire.Socketpair each.
	Gateway, Control, Status, Changes *os.File
	// NodeSockets is the folder that the node sees as nodefs.Sockets.
	NodeSockets *os.File
	// Owners goes with Options.Admitted.
	Owners *os.File
	// Direct is set if pods may have direct sockets.
	Direct *DirectFiles
}

// The descriptors that an agent uses only if it needs them.
const (
	fdNodeSockets = iota + 7
	fdOwners
	fdSockets
	fdConntrack
)

// Command makes the command for one start of the agent.
func Command(o Options, f Files) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe", Entry)
	cmd.Args[0] = "kelp"
	cmd.Stdin = optionsFormat.Input(o)
	cmd.ExtraFiles = []*os.File{f.Gateway, f.Control, f.Status, f.Changes, f.NodeSockets, f.Owners}
	if f.Direct != nil {
		cmd.ExtraFiles = append(cmd.ExtraFiles, f.Direct.Sockets, f.Direct.Conntrack)
	}
	return cmd
}

// Main runs the agent until ctx ends. The process must then exit.
func Main(ctx context.Context) (err error) {
	notify := ready.Claim().Ready
	a := &agent{files: Files{Gateway: os.NewFile(3, "gateway"), Control: os.NewFile(4, "control"), Status: os.NewFile(5, "status"), Changes: os.NewFile(6, "changes")}}
	if a.Options, err = optionsFormat.Read(os.Stdin); err != nil {
		return fmt.Errorf("only kelp up can start the network agent: %w", err)
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	a.group, ctx = errgroup.WithContext(ctx)
	if err := a.start(ctx); err != nil {
		stop()
		return errors.Join(a.group.Wait(), err)
	}
	notify()
	return a.group.Wait()
}

type agent struct {
	Options
	files    Files
	group    *errgroup.Group
	refusals refusal.Log

	// These act on the settings.
	guard     *hostGuard
	proxy     *outbound.Proxy
	publisher *inbound.Publisher
	pods      *direct.Pods
	// stopFollowing is set while followSiblings runs.
	stopFollowing func()
}

func (a *agent) start(ctx context.Context) error {
	var files unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &files); err != nil {
		return err
	}
	limits, err := LimitsFor(files.Cur)
	if err != nil {
		return err
	}
	thread, err := netns.Join(a.files.Gateway)
	if err != nil {
		return err
	}
	// Each kind of work has a loop, so a flood of one kind delays no other.
	loops := make([]*poll.Loop, 4+min(runtime.NumCPU(), maxBulkLoops))
	for i := range loops {
		if loops[i], err = poll.New(); err != nil {
			return err
		}
	}
	apiLoop, ingressLoop, tcpLoop, udpLoop := loops[0], loops[1], loops[2], loops[3]
	// With a processor to spare for each loop, the scheduler leaves them alone.
	runtime.GOMAXPROCS(len(loops) + 2)

	policy, flows, bulk := access.New(a.Spec.Addresses, a.Settings.Config.Network), quota.New(limits.Flows), relay.NewBulk(loops[4:]...)
	if a.Mixed != nil {
		policy.Claimed = a.Mixed.Address
	}
	guard, err := a.guardHost(ctx, policy)
	if err != nil {
		return err
	}
	a.guard = guard
	a.pods = a.directPods()
	a.proxy, err = outbound.Start(outbound.Config{
		Spec: a.Spec, Gateway: thread, Intercept: a.Intercept,
		Policy: policy, Closed: guard.Closes, Refusals: &a.refusals, Flows: flows, Bulk: bulk, Direct: a.pods,
	}, tcpLoop, udpLoop)
	if err != nil {
		return err
	}
	owners, err := a.owners()
	if err != nil {
		return err
	}
	api := inbound.NewServer(apiLoop, policy, owners, &a.refusals, relay.NewBulk(), quota.New(limits.API), flows)
	published := inbound.NewServer(ingressLoop, policy, owners, &a.refusals, bulk, flows)
	published.Direct = a.pods
	for _, loop := range loops {
		a.run(ctx, loop, loop == apiLoop || loop == ingressLoop)
	}

	if err := a.serveDNS(ctx, thread, limits.DNS); err != nil {
		return fmt.Errorf("serve DNS in the gateway: %w", err)
	}
	address := netip.AddrPortFrom(access.Loopback(netip.IPv4Unspecified()), a.APIPort)
	if a.Mixed != nil {
		err = a.serveMixed(ctx, api, thread)
	} else {
		err = a.serveAPI(ctx, api, address, inbound.Route{OwnerOnly: true, Others: a.otherUsers(limits)})
	}
	if err != nil {
		return err
	}
	// Strangers get none of the connections that are kept for the owner.
	if a.JoinAddress.IsValid() && !a.JoinAddress.Addr().IsLoopback() {
		if err := a.serveAPI(ctx, published, a.JoinAddress, inbound.Route{}); err != nil {
			return err
		}
	}
	a.publisher = inbound.NewPublisher(published, a.Settings.Config.Network, address, a.heldByOthers)
	if err := a.tellOthers(ctx, a.publisher.Held); err != nil {
		return err
	}
	a.watchSiblings(ctx)
	c := newControl(func(ctx context.Context, wanted []ports.Listener) []ports.Result {
		results := a.publisher.Reconcile(ctx, wanted)
		guard.publish(fromNode, a.publisher.Held())
		return results
	})
	listener, err := net.FileListener(a.files.Control)
	if err != nil {
		return err
	}
	a.group.Go(func() error { return c.serve(ctx, listener) })
	a.group.Go(func() error {
		return wire.Serve(ctx, a.files.Status, func(conn io.ReadWriter) {
			guard.collectRefusals()
			s := Status{Ports: c.results(), Flows: flows.Usage(), Refusals: a.refusals.Counts()}
			for _, r := range s.Refusals {
				s.Flows.Refused += r.Count
			}
			_ = StatusFormat.Write(conn, s) // The keeper may have stopped waiting.
		})
	})
	follower := &plan.Follower{Handle: func(change plan.Change) error {
		return c.pause(ctx, func(wanted []ports.Listener) error { return a.change(ctx, change, wanted) })
	}}
	a.group.Go(func() error { return wire.Serve(ctx, a.files.Changes, follower.Answer) })
	a.group.Go(func() error { return reportRefusals(ctx, flows, guard) })
	slog.Info("serving", "api", address, "flowLimit", limits.Flows)
	return nil
}

func (a *agent) owners() (*inbound.Owners, error) {
	if a.Admitted != nil {
		return inbound.NewOwners(os.NewFile(fdOwners, "owners"), a.Admitted...), nil
	}
	// In this user namespace the cluster's owner is root, and all other users are nobody.
	socket, err := inbound.OwnersSocket()
	if err != nil {
		return nil, err
	}
	return inbound.NewOwners(socket, uint32(os.Geteuid())), nil
}

// run starts a loop, whose new sockets are the gateway's or else the host's.
func (a *agent) run(ctx context.Context, loop *poll.Loop, inGateway bool) {
	a.group.Go(func() error {
		done := make(chan error)
		netns.Go(func() {
			if inGateway {
				if err := netns.Enter(a.files.Gateway); err != nil {
					done <- err
					return
				}
			}
			done <- loop.Run(ctx)
		})
		return <-done
	})
}

func (a *agent) serveAPI(ctx context.Context, server *inbound.Server, address netip.AddrPort, route inbound.Route) error {
	route.API, route.Targets = true, []netip.AddrPort{netip.AddrPortFrom(a.Spec.Addresses.IPv4.Node(a.Spec.Index), nodefs.APIPort)}
	switch err := server.Listen(ctx, ports.TCP, address, route); {
	case err == nil:
		return nil
	case errors.Is(err, unix.EADDRINUSE):
		return fmt.Errorf("listen for the API on %s: another program has that port; stop it, or set apiServer.port", address)
	case errors.Is(err, unix.EACCES):
		return fmt.Errorf("listen for the API on %s: the host does not allow this user that port; set a higher apiServer.port", address)
	default:
		return fmt.Errorf("listen for the API on %s: %w", address, err)
	}
}

func (a *agent) serveDNS(ctx context.Context, thread *netns.Thread, limit int) error {
	forwarder := &dns.Forwarder{
		Servers: dns.HostServers,
		Hosts:   &dns.Hosts{Path: "/etc/hosts", Cluster: a.Spec.Addresses},
		Slots:   quota.New(limit),
	}
	return thread.Do(func() error {
		for _, f := range a.Spec.Families() {
			address := netip.AddrPortFrom(f.Gateway(), transit.DNSPort)
			udp, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(address))
			if err != nil {
				return err
			}
			tcp, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(address))
			if err != nil {
				return err
			}
			a.group.Go(func() error { return forwarder.ServeUDP(ctx, udp) })
			a.group.Go(func() error { return forwarder.ServeTCP(ctx, tcp) })
		}
		return nil
	})
}
