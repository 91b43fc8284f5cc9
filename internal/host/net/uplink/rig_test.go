package uplink

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/config"
	"kelp/internal/contract/member"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/contract/ports"
	"kelp/internal/host/net/agent"
	"kelp/internal/host/net/mesh"
	"kelp/internal/host/net/transit"
	"kelp/internal/host/state"
	"kelp/internal/sys/netns"
	"kelp/test/testhost"
)

// These tests run the real gateway and agent, as an ordinary user of a test
// host, around a node that is only a network namespace. The test binary plays
// the keeper, and the tests make the node's sockets themselves.

const (
	program    = "uplink.test"
	keeperWord = "test-keeper"
	apiPort    = 16443
	patience   = 60 * time.Second
)

var (
	testAddresses = addrs.Plan{
		IPv4:      addrs.Family{Pods: prefix("10.244.0.0/16"), Services: prefix("10.96.0.0/16"), Nodes: prefix("10.95.0.0/24")},
		IPv6:      addrs.Family{Pods: prefix("fd44::/56"), Services: prefix("fd96::/112"), Nodes: prefix("fd95::/64")},
		DualStack: true,
	}
	// The node holds these, as if pods did.
	pod4, otherPod4, pod6 = ip("10.244.0.2"), ip("10.244.0.3"), ip("fd44::2")

	prefix, ip, at = netip.MustParsePrefix, netip.MustParseAddr, netip.AddrPortFrom
)

func TestMain(m *testing.M) {
	var err error
	switch {
	case slices.Contains(os.Args, agent.Entry):
		err = agent.Main(context.Background())
	case slices.Contains(os.Args, mesh.Entry):
		err = mesh.Main(context.Background())
	case slices.Contains(os.Args, keeperWord):
		err = playKeeper()
	default:
		os.Exit(m.Run())
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

type rigOptions struct {
	Network   config.Network
	NoTProxy  bool
	OpenFiles int
	Self      member.Member
	Mesh      *member.Mesh
	prepare   func(*rig)
}

type keeperReport struct {
	Failure string
	NodePID int
	Driver  string
	Notes   []string
}

// playKeeper reads options, reports, and then answers each change with its
// acknowledgement, and each null with the status.
func playKeeper() error {
	in, out := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	var o rigOptions
	if err := in.Decode(&o); err != nil {
		return err
	}
	node := exec.Command("sleep", "1h")
	node.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	home, err := os.Open(".")
	if err := errors.Join(err, node.Start()); err != nil {
		return err
	}
	intercept := (*transit.Gateway).Intercept
	if o.NoTProxy {
		intercept = func(*transit.Gateway) error { return transit.ErrNoTProxy }
	}
	ctx, folder := context.Background(), state.Cluster{Home: "state", Name: "kelp"}
	if err := os.MkdirAll(string(folder.Node()), 0o700); err != nil {
		return err
	}
	link, err := connect(ctx, Options{Folder: folder, NodePID: node.Process.Pid, APIPort: apiPort, Sockets: home, Mesh: o.Mesh,
		Settings: plan.Settings{Revision: 1, Config: config.Config{Network: o.Network}.Live()},
		Plan:     &plan.Node{Index: o.Self.Index, Member: &o.Self, Addresses: testAddresses, Config: config.Config{Network: o.Network}}}, intercept)
	if err != nil {
		return out.Encode(keeperReport{Failure: err.Error()})
	}
	for _, p := range link.Processes() {
		if p.Await != nil {
			go reportReadiness(p)
		}
		go func() {
			for ; ; time.Sleep(200 * time.Millisecond) {
				cmd := p.Command()
				cmd.Stderr = os.Stderr
				fmt.Fprintln(os.Stderr, p.Name, "ended:", cmd.Run())
			}
		}()
	}
	err = out.Encode(keeperReport{NodePID: node.Process.Pid, Driver: link.Driver(), Notes: link.Notes()})
	for err == nil {
		var change *plan.Change
		if in.Decode(&change) != nil {
			break
		} else if change != nil {
			ack, _ := link.Change(ctx, *change)
			err = out.Encode(ack)
			continue
		}
		limited, cancel := context.WithTimeout(ctx, 5*time.Second)
		status, _ := link.Status(limited)
		cancel()
		err = out.Encode(status)
	}
	return err
}

func reportReadiness(p Process) {
	for {
		ctx, cancel := context.WithTimeout(context.Background(), 300*time.Millisecond)
		err := p.Await(ctx)
		if cancel(); err == nil {
			fmt.Fprintln(os.Stderr, p.Name, "works")
			return
		}
		fmt.Fprintln(os.Stderr, err)
	}
}

type rig struct {
	*testing.T
	keeperReport
	network    *testhost.Network
	host, peer *testhost.Host
	user       *testhost.User
	node       *netns.Thread
	log        lockedText
	ask        *json.Encoder
	answers    *json.Decoder
	sockets    string
	changes    int
	ports      *ports.Client
}

type lockedText struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *lockedText) Write(b []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(b)
}

func (l *lockedText) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func startHosts(t *testing.T, names ...string) []*testhost.Host {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("making test hosts needs root")
	}
	t.Parallel()
	network, hosts := testhost.Start(t, names...)
	must(network.Install("/proc/self/exe", program))(t)
	return hosts
}

// startKeeper returns once the keeper has connected the node, or failed to.
func startKeeper(t *testing.T, o rigOptions) *rig {
	t.Helper()
	hosts := startHosts(t, "host", "peer")
	return startKeeperOn(t, hosts[0], hosts[1], o)
}

func startKeeperOn(t *testing.T, host, peer *testhost.Host, o rigOptions) *rig {
	t.Helper()
	r := &rig{T: t, network: host.Network, host: host, peer: peer}
	r.user = must(r.host.AddUser("ann"+strconv.Itoa(o.Self.Index), testhost.UserOptions{SubIDs: testhost.NoSubIDs}))(t)
	if o.prepare != nil {
		o.prepare(r)
	}
	args := []string{"unshare", "--map-root-user", program, keeperWord}
	if o.OpenFiles != 0 {
		args = append([]string{"prlimit", "--nofile=" + strconv.Itoa(o.OpenFiles)}, args...)
	}
	keeper := r.user.Command(t.Context(), args[0], args[1:]...)
	keeper.Stderr = &r.log
	r.ask, r.answers = json.NewEncoder(must(keeper.StdinPipe())(t)), json.NewDecoder(must(keeper.StdoutPipe())(t))
	r.check(keeper.Start())
	t.Cleanup(func() {
		if _ = keeper.Wait(); t.Failed() {
			t.Logf("the keeper's log:\n%s", &r.log)
		}
	})
	r.check(r.ask.Encode(o))
	r.check(r.answers.Decode(&r.keeperReport))
	return r
}

func newRig(t *testing.T, o rigOptions) *rig {
	t.Helper()
	r := startKeeper(t, o)
	r.enterNode(pod4, otherPod4, pod6)
	return r
}

// enterNode gives the node the addresses of pods, and waits for the agent.
func (r *rig) enterNode(pods ...netip.Addr) {
	t := r.T
	if t.Helper(); r.Failure != "" {
		t.Fatal(r.Failure)
	}
	ns := must(os.Open(r.host.ProcDir(r.NodePID) + "/ns/net"))(t)
	defer ns.Close()
	r.node = must(netns.Join(ns))(t)
	t.Cleanup(r.node.Close)
	// pasta sends from the pod's own UDP port, and drops the packet if a socket of the host has that port.
	r.check(r.node.Do(func() error {
		return os.WriteFile("/proc/sys/net/ipv4/ip_local_port_range", []byte("10000 15999"), 0)
	}))
	for _, pod := range pods {
		r.check(r.node.Do(func() error { return hold(pod) }))
	}
	r.awaitAgent()

	home := must(os.Open(r.user.Home))(t)
	t.Cleanup(func() { home.Close() })
	r.sockets = fmt.Sprintf("/proc/self/fd/%d/", home.Fd())
	r.ports = ports.NewClient(r.sockets + nodefs.AgentSocketName)
	go r.ports.Run(t.Context(), func([]ports.Result) {})
}

// hold gives the calling thread's namespace an address.
func hold(a netip.Addr) error {
	address, err := netlink.ParseAddr(netip.PrefixFrom(a, a.BitLen()).String())
	if err != nil {
		return err
	}
	address.Flags = syscall.IFA_F_NODAD
	return netlink.AddrAdd(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1, Name: "lo"}}, address)
}

func must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		if t.Helper(); err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func (r *rig) check(err error) {
	if r.Helper(); err != nil {
		r.Fatal(err)
	}
}

func (r *rig) wantError(what string, err, want error) {
	if r.Helper(); !errors.Is(err, want) {
		r.Errorf("%s: got the error %v, want %v", what, err, want)
	}
}

func (r *rig) eventually(what string, done func() bool) {
	r.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			r.Fatalf("gave up waiting until %s", what)
		}
	}
}

func (r *rig) status() (s Status) {
	r.check(r.ask.Encode(nil))
	r.check(r.answers.Decode(&s))
	return s
}

func (r *rig) awaitAgent() {
	r.eventually("the agent answers", func() bool { return r.status().Flows.Limit > 0 })
}

func (r *rig) awaitFlows(n int) {
	r.Helper()
	r.eventually(fmt.Sprintf("%d flows are open", n), func() bool { return r.status().Flows.Open == n })
}

// signal signals the user's processes that have word among their arguments, and
// returns the last.
func (r *rig) signal(word string, sig syscall.Signal) (pid int) {
	for _, p := range must(r.user.Processes())(r) {
		if slices.Contains(p.Args, word) {
			pid = p.PID
			r.check(r.host.Signal(p.PID, sig))
		}
	}
	if pid == 0 {
		r.Fatalf("no process has the argument %s", word)
	}
	return pid
}

func (r *rig) root(script string) { must(r.host.Root().Run(r.Context(), "sh", "-ec", script))(r) }

// publish returns the results once the agent has acted on listeners.
func (r *rig) publish(listeners ...ports.Listener) (results []ports.Result) {
	stamp := strconv.FormatInt(time.Now().UnixNano(), 10)
	for i := range listeners {
		l := &listeners[i]
		l.ID, l.Owner = fmt.Sprint(l.Protocol, l.Port, l.HostIP, i), stamp
	}
	r.ports.Set(listeners)
	r.eventually("the agent has the listeners", func() bool {
		results = r.status().Ports
		return len(results) == len(listeners) && (len(results) == 0 || results[0].Owner == stamp)
	})
	return results
}

// place is the node, a host, or a user of a host.
type place interface{ Do(func() error) error }

// dial connects from a place, and from the address from if that is valid.
func (r *rig) dial(p place, network string, from netip.Addr, to netip.AddrPort) (conn net.Conn, err error) {
	dialer := net.Dialer{Timeout: patience}
	if from.IsValid() && network == "tcp" {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(at(from, 0))
	} else if from.IsValid() {
		dialer.LocalAddr = net.UDPAddrFromAddrPort(at(from, 0))
	}
	err = p.Do(func() (err error) {
		conn, err = dialer.Dial(network, to.String())
		return err
	})
	if err != nil {
		return nil, err
	}
	r.Cleanup(func() { conn.Close() })
	return conn, conn.SetDeadline(time.Now().Add(patience))
}

// fromPod connects from the pod of to's IP version.
func (r *rig) fromPod(network string, to netip.AddrPort) (net.Conn, error) {
	if to.Addr().Is6() {
		return r.dial(r.node, network, pod6, to)
	}
	return r.dial(r.node, network, pod4, to)
}

// serve handles TCP connections to a port of every address of a place.
func (r *rig) serve(p place, port uint16, handle func(*net.TCPConn)) {
	var l *net.TCPListener
	r.check(p.Do(func() (err error) {
		l, err = net.ListenTCP("tcp", &net.TCPAddr{Port: int(port)})
		return err
	}))
	r.Cleanup(func() { l.Close() })
	go func() {
		for {
			conn, err := l.AcceptTCP()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				handle(conn)
			}()
		}
	}()
}

// serveUDP answers each datagram to address.
func (r *rig) serveUDP(p place, address netip.AddrPort, answer func(client netip.Addr, data []byte) []byte) {
	var conn *net.UDPConn
	r.check(p.Do(func() (err error) {
		conn, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(address))
		return err
	}))
	r.check(conn.SetReadBuffer(1 << 20))
	r.Cleanup(func() { conn.Close() })
	go func() {
		for buffer := make([]byte, 1<<16); ; {
			n, client, err := conn.ReadFromUDPAddrPort(buffer)
			if err != nil {
				return
			}
			_, _ = conn.WriteToUDPAddrPort(answer(client.Addr(), buffer[:n]), client)
		}
	}()
}

// echo copies by hand, so that it shares no pipes or bugs with splice.
func echo(conn *net.TCPConn) { _, _ = io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{conn}) }

func echoUDP(_ netip.Addr, data []byte) []byte { return data }

// whoami answers a line with the client's address.
func whoami(conn *net.TCPConn) {
	if _, err := bufio.NewReader(conn).ReadString('\n'); err == nil {
		_, _ = io.WriteString(conn, conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap().String())
	}
}

func whoamiUDP(client netip.Addr, _ []byte) []byte { return []byte(client.String()) }

// ask sends a line and returns the answer, or the error of the dial before it.
func ask(conn net.Conn, err error) (string, error) {
	if err != nil {
		return "", err
	}
	if _, err := io.WriteString(conn, "hello\n"); err != nil {
		return "", err
	}
	buffer := make([]byte, 256)
	n, err := conn.Read(buffer)
	return string(buffer[:n]), err
}

// hears returns a check that the answer to ask is want.
func (r *rig) hears(want any) func(net.Conn, error) {
	return func(conn net.Conn, err error) {
		r.Helper()
		if got, err := ask(conn, err); err != nil || got != fmt.Sprint(want) {
			r.Errorf("got %q, %v; want %q", got, err, fmt.Sprint(want))
		}
	}
}

// reaches checks that a pod gets an echo from to.
func (r *rig) reaches(network string, to netip.AddrPort) {
	r.Helper()
	if network == "tcp" && r.Driver == string(config.DriverPasta) {
		r.eventually(fmt.Sprint(to, " answers"), func() bool {
			err := r.tryEcho(to)
			if !errors.Is(err, os.ErrDeadlineExceeded) {
				r.check(err)
			}
			return err == nil
		})
		return
	}
	r.hears("hello\n")(r.fromPod(network, to))
}

// tryEcho gives up early, because on a busy machine Debian 12's pasta stalls about one TCP connection in 200 for good.
func (r *rig) tryEcho(to netip.AddrPort) error {
	conn, err := r.fromPod("tcp", to)
	if err != nil {
		return err
	}
	got, err := ask(conn, conn.SetDeadline(time.Now().Add(2*time.Second)))
	if err == nil && got != "hello\n" {
		return fmt.Errorf("%s answered %q", to, got)
	}
	return err
}

// fails returns a check that ask fails with one of want.
func (r *rig) fails(want ...error) func(net.Conn, error) {
	return func(conn net.Conn, err error) {
		r.Helper()
		got, err := ask(conn, err)
		if !slices.ContainsFunc(want, func(w error) bool { return errors.Is(err, w) }) {
			r.Errorf("got %q, %v; want one of the errors %v", got, err, want)
		}
	}
}
