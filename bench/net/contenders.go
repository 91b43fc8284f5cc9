package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"kelp/internal/host/net/agent"
	"kelp/internal/host/net/mesh"
	"kelp/test/testhost"
)

// contender is a network with a worker behind it, whose port it publishes.
type contender struct {
	name string
	port uint16
	// One of helpers is in the arguments of each process that carries its traffic.
	helpers []string
	// peer is set for those that kelp is compared with.
	peer bool
	// routes are those that it is measured on.
	routes []route
	// farPod is the worker that it reaches on the route betweenPods.
	farPod  netip.AddrPort
	version string
	start   func(context.Context, *lab, *contender) error
}

var (
	inbound  = []route{fromNetwork, fromLoopback}
	edge     = append([]route{outgoing}, inbound...)
	across   = []route{betweenPods, withLoss}
	anyRoute = slices.Concat(across, edge)
)

// directName is kelp with direct sockets, which are for TCP alone.
const directName = "direct"

var contenders = []contender{
	{name: "host", port: 5010, routes: anyRoute, start: startBare},
	{name: "kelp", port: 5011, helpers: []string{agent.Entry, mesh.Entry}, routes: anyRoute, start: startKelp},
	{name: directName, port: 5020, routes: []route{outgoing, fromNetwork, betweenPods}, start: startKelp},
	{name: "pasta", port: 5012, helpers: []string{"-t 5012"}, peer: true, routes: edge, start: alone(startPasta("pasta"))},
	{name: "pasta-stable", port: 5015, helpers: []string{"-t 5015"}, peer: true, routes: edge, start: alone(startPasta("pasta-stable"))},
	{name: "slirp4netns", port: 5013, helpers: []string{"slirp-5013"}, peer: true, routes: edge, start: alone(startSlirp)},
	{name: "RootlessKit", port: 5014, helpers: []string{"--port-driver"}, peer: true, routes: inbound, start: startRootlessKit},
	vxlan("pasta", 5016, 1450, "-t 5016", startPasta("pasta"), across...),
	vxlan("pasta", 5017, 65450, "-t 5017", startPasta("pasta"), across...),
	vxlan("slirp4netns", 5018, 1450, "slirp-5018", startSlirp, betweenPods),
	vxlan("slirp4netns", 5019, 65450, "slirp-5019", startSlirp, betweenPods),
}

// driver runs a command behind a peer on a user's host. It publishes the
// contender's port, and with UDP also udpPort.
type driver func(ctx context.Context, l *lab, c *contender, user *testhost.User, udpPort uint16, command []string) error

func alone(start driver) func(context.Context, *lab, *contender) error {
	return func(ctx context.Context, l *lab, c *contender) error {
		return start(ctx, l, c, l.near, c.port, l.workerArgs(c.port))
	}
}

// vxlan joins a namespace on each host as Usernetes does: by the kernel's VXLAN,
// whose datagrams go through a driver. Above 1450 the hosts fragment them.
func vxlan(name string, port uint16, mtu int, helper string, start driver, routes ...route) contender {
	const script = `ip link add vxlan0 mtu "$1" type vxlan id 1 remote "$2" dstport "$3" nolearning
ip address add "$4"/24 dev vxlan0; ip link set vxlan0 up; shift 4; exec "$@"`
	near, far, tunnel := netip.MustParseAddr("198.18.0.1"), netip.MustParseAddr("198.18.0.2"), port+100
	return contender{
		name: fmt.Sprintf("VXLAN %d, %s", mtu, name), port: port, helpers: []string{helper}, peer: true,
		routes: routes, farPod: netip.AddrPortFrom(far, port),
		start: func(ctx context.Context, l *lab, c *contender) error {
			side := func(user, other *testhost.User, address netip.Addr) error {
				command := []string{"sh", "-ec", script, "sh", strconv.Itoa(mtu), other.Host.IPv4.String(), strconv.Itoa(int(tunnel)), address.String()}
				return start(ctx, l, c, user, tunnel, append(command, l.workerArgs(port)...))
			}
			return errors.Join(side(l.near, l.far, near), side(l.far, l.near, far))
		},
	}
}

func startBare(ctx context.Context, l *lab, c *contender) (err error) {
	c.farPod = l.remote()
	if c.version, err = l.near.Run(ctx, "uname", "-sr"); err != nil {
		return err
	}
	return l.spawn(ctx, l.near, l.workerArgs(c.port)...)
}

func startPasta(program string) driver {
	return func(ctx context.Context, l *lab, c *contender, user *testhost.User, udpPort uint16, command []string) (err error) {
		if c.version, err = user.Run(ctx, l.peerBin+program, "--version"); err != nil {
			return err
		}
		return l.spawn(ctx, user, append([]string{l.peerBin + program, "--foreground", "--quiet", "--config-net", "--mtu", l.mtu,
			"-t", strconv.Itoa(int(c.port)), "-u", strconv.Itoa(int(udpPort)), "-T", "none", "-U", "none", "--"}, command...)...)
	}
}

func startSlirp(ctx context.Context, l *lab, c *contender, user *testhost.User, udpPort uint16, command []string) (err error) {
	if c.version, err = user.Run(ctx, l.peerBin+"slirp4netns", "--version"); err != nil {
		return err
	}
	pidFile, api := fmt.Sprint(c.port, ".pid"), fmt.Sprint("/tmp/slirp-", c.port)
	if err := l.spawn(ctx, user, append([]string{"unshare", "--map-root-user", "--net", "sh", "-c", `echo $$ >"$0"; exec "$@"`, pidFile}, command...)...); err != nil {
		return err
	}
	var pid int
	err = await(ctx, func() error {
		text, _ := os.ReadFile(user.Path(pidFile))
		_, err := fmt.Sscanln(string(text), &pid)
		return err
	})
	if err != nil {
		return err
	}
	if err := l.spawn(ctx, user, l.peerBin+"slirp4netns", "--configure", "--mtu", l.mtu, "--api-socket", api, strconv.Itoa(pid), "tap0"); err != nil {
		return err
	}
	for protocol, port := range map[string]uint16{"tcp": c.port, "udp": udpPort} {
		request := fmt.Sprintf(`{"execute":"add_hostfwd","arguments":{"proto":%q,"host_port":%d,"guest_port":%[2]d}}`, protocol, port)
		if err := await(ctx, func() error { return askSlirp(user.Host.ProcDir(1)+"/root"+api, request) }); err != nil {
			return err
		}
	}
	return nil
}

func askSlirp(socket, request string) error {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: socket})
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := io.WriteString(conn, request); err != nil {
		return err
	}
	if err := conn.CloseWrite(); err != nil {
		return err
	}
	if answer, err := io.ReadAll(conn); err != nil || !strings.Contains(string(answer), "return") {
		return fmt.Errorf("slirp4netns answered %q (%v)", answer, err)
	}
	return nil
}

func startRootlessKit(ctx context.Context, l *lab, c *contender) (err error) {
	if c.version, err = l.near.Run(ctx, l.peerBin+"rootlesskit", "--version"); err != nil {
		return err
	}
	publish := fmt.Sprintf("0.0.0.0:%d:%[1]d/", c.port)
	return l.spawn(ctx, l.near, append([]string{l.peerBin + "rootlesskit", "--net=none", "--port-driver=builtin",
		"--source-ip-transparent=false", "--publish", publish + "tcp", "--publish", publish + "udp"}, l.workerArgs(c.port)...)...)
}
