// Package agent is the process that holds the host's sockets for a node. It
// keeps no state that matters: if it dies, open connections are reset, pods
// keep running, and its successor carries on.
package agent

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"kelp/internal/config"
	"kelp/internal/foreign"
	"kelp/internal/layout"
	"kelp/internal/net/egress"
	"kelp/internal/net/gateway"
	"kelp/internal/net/ingress"
	"kelp/internal/net/inquiry"
	"kelp/internal/net/netns"
	"kelp/internal/net/poll"
	"kelp/internal/net/ports"
	"kelp/internal/net/quota"
	"kelp/internal/net/reach"
	"kelp/internal/net/relay"
	"kelp/internal/net/resolvconf"
	"kelp/internal/net/resolver"
	"kelp/internal/ready"
)

// Word is the argument that makes the kelp program run Main.
const Word = "internal-agent"

// maxBulkLoops is how many cores heavy streams may use.
const maxBulkLoops = 4

// Settings are what the keeper tells the agent.
type Settings struct {
	Spec gateway.Spec
	// Intercept is set for the built-in driver.
	Intercept bool
	Network   config.Network
	APIPort   uint16
	// JoinAddress is where other hosts reach the API, if they may.
	JoinAddress netip.AddrPort
	// Foreign is set for a node of a cluster that is not kelp's, which has no API here.
	Foreign *foreign.Node
}

// Status is the agent's state.
type Status struct {
	Ports []ports.Result `json:"ports"`
	Flows quota.Usage    `json:"flows"`
}

// Files are what the keeper holds open for one agent after another.
type Files struct {
	// Gateway is the namespace, Control the listener for the node, and Status
	// one end of an inquiry.Pair.
	Gateway, Control, Status *os.File
}

// Commands returns a function that makes the agent's command.
func Commands(s Settings, f Files) (func() *exec.Cmd, error) {
	settings, err := json.Marshal(s)
	return func() *exec.Cmd {
		cmd := exec.Command("/proc/self/exe", Word)
		cmd.Args[0] = "kelp"
		cmd.Stdin = bytes.NewReader(settings)
		cmd.ExtraFiles = []*os.File{f.Gateway, f.Control, f.Status}
		return cmd
	}, err
}

// Main runs the agent until ctx ends. The process must then exit.
func Main(ctx context.Context) error {
	notify := ready.Claim().Ready
	a := &agent{files: Files{os.NewFile(3, "gateway"), os.NewFile(4, "control"), os.NewFile(5, "status")}}
	if err := json.NewDecoder(os.Stdin).Decode(&a.Settings); err != nil {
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
	Settings
	files Files
	group *errgroup.Group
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

	policy, flows, bulk := reach.New(a.Spec.Addresses, a.Network), quota.New(limits.Flows), relay.NewBulk(loops[4:]...)
	if a.Foreign != nil {
		policy.Claimed = a.Foreign.Address
	}
	err = egress.Start(egress.Config{Spec: a.Spec, Gateway: thread, Intercept: a.Intercept, Policy: policy, Flows: flows, Bulk: bulk}, tcpLoop, udpLoop)
	if err != nil {
		return err
	}
	api, err := ingress.NewServer(apiLoop, policy, relay.NewBulk(), quota.New(limits.API), flows)
	if err != nil {
		return err
	}
	published, err := ingress.NewServer(ingressLoop, policy, bulk, flows)
	if err != nil {
		return err
	}
	for _, loop := range loops {
		a.run(ctx, loop, loop == apiLoop || loop == ingressLoop)
	}

	if err := a.serveDNS(ctx, thread, limits.DNS); err != nil {
		return fmt.Errorf("serve DNS in the gateway: %w", err)
	}
	address := netip.AddrPortFrom(reach.Loopback(netip.IPv4Unspecified()), a.APIPort)
	if a.Foreign != nil {
		err = a.serveForeign(ctx, api, thread)
	} else {
		err = a.serveAPI(ctx, api, address, true)
	}
	if err != nil {
		return err
	}
	// Strangers get none of the connections that are kept for the owner.
	if a.JoinAddress.IsValid() && !a.JoinAddress.Addr().IsLoopback() {
		if err := a.serveAPI(ctx, published, a.JoinAddress, false); err != nil {
			return err
		}
	}
	c := newControl(ingress.NewPublisher(published, a.Network, address).Reconcile)
	listener, err := net.FileListener(a.files.Control)
	if err != nil {
		return err
	}
	a.group.Go(func() error { return c.serve(ctx, listener) })
	a.group.Go(func() error {
		return inquiry.Serve(ctx, a.files.Status, func() Status { return Status{Ports: c.results(), Flows: flows.Usage()} })
	})
	a.group.Go(func() error { return reportRefusals(ctx, flows) })
	slog.Info("serving", "api", address, "flowLimit", limits.Flows)
	return nil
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

func (a *agent) serveAPI(ctx context.Context, server *ingress.Server, address netip.AddrPort, ownerOnly bool) error {
	target := netip.AddrPortFrom(a.Spec.Addresses.IPv4.Node(a.Spec.Index), layout.APIPort)
	switch err := server.Listen(ctx, ports.TCP, address, ingress.Route{Targets: []netip.AddrPort{target}, OwnerOnly: ownerOnly}); {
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
	forwarder := &resolver.Forwarder{
		Servers: func() []netip.AddrPort { return resolver.HostServers(resolvconf.Path) },
		Slots:   quota.New(limit),
	}
	return thread.Do(func() error {
		for _, f := range a.Spec.Families() {
			address := netip.AddrPortFrom(f.Gateway(), gateway.DNSPort)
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
