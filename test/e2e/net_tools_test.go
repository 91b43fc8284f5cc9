//go:build e2e

package e2e

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"kelp/test/testhost"
)

// The ports of the server image, which serveNet also has.
const (
	netEchoPort   = 7007
	netWhoamiPort = 7008
)

var netTransports = []string{"tcp", "udp"}

// dualStack is the cluster of the network tests that need settings but leave
// the host alone. Each of them publishes ports of its own.
var dualStack = &lazyCluster{spec: clusterSpec{
	flags: "--publish-address ::",
	config: `network:
  dualStack: true
  portMappings: [{port: 80, hostPort: 8080}]
  hostLoopbackPorts: [7008, 7106]
  denyEgress: [198.51.100.0/24]
  allowEgress: [198.51.100.2/32]
`,
	prepare: func(s terminal) {
		check(s.t, s.Host.Sysctl(fmt.Sprintf("net/ipv4/ping_group_range=%d %[1]d", s.GID)))
	},
}}

// netPlace is where a connection starts: a host, a user or a pod.
type netPlace interface {
	Do(func() error) error
}

// netPod is a pod of the server image. The test opens sockets in its network
// namespace, which to the cluster is the same as a program in the pod doing so.
type netPod struct {
	name string
	// addrs has one address of each of the cluster's families.
	addrs []netip.Addr
	ns    *os.File
}

// startNetPods starts pods that have the label run=NAME. A name may be followed
// by a space and the YAML of more container ports.
func (s terminal) startNetPods(names ...string) []*netPod {
	s.t.Helper()
	return s.startNetPodsOn(s, "", names...)
}

// startNetPodsOn starts them on a node of owner's.
func (s terminal) startNetPodsOn(owner terminal, node string, names ...string) []*netPod {
	s.t.Helper()
	var manifest strings.Builder
	pods, marks := make([]*netPod, len(names)), make([]string, len(names))
	for i, entry := range names {
		name, ports, _ := strings.Cut(entry, " ")
		pods[i], marks[i] = &netPod{name: name}, rand.Text()
		fmt.Fprintf(&manifest, `---
apiVersion: v1
kind: Pod
metadata: {name: %s, labels: {run: %[1]s}}
spec:
  nodeName: %q
  containers:
  - name: server
    image: registry.test/server:1
    command: [server, %q]
    readinessProbe: {httpGet: {port: 8080}, periodSeconds: 1, timeoutSeconds: 30}
    ports: [{name: whoami, containerPort: 7008}, {name: whoami-udp, containerPort: 7008, protocol: UDP}, %s]
`, name, node, marks[i], ports)
	}
	created := strings.Join(strings.Fields(s.run(`kubectl create -o name -f - <<<"$1"`, manifest.String())), " ")
	s.await("--for=condition=Ready " + created)
	addrs, all := s.netAddrs(created, "..podIPs[*].ip"), owner.processes()
	families := len(addrs) / len(pods)
	for i, p := range pods {
		p.addrs = addrs[i*families : (i+1)*families]
		at := slices.IndexFunc(all, func(p testhost.Process) bool { return slices.Contains(p.Args, marks[i]) })
		if at < 0 {
			s.t.Fatalf("pod %s has no process", p.name)
		}
		var err error
		p.ns, err = os.Open(owner.Host.ProcDir(all[at].PID) + "/ns/net")
		check(s.t, err)
		s.t.Cleanup(func() { p.ns.Close() })
	}
	return pods
}

func (p *netPod) Do(f func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		home, err := os.Open("/proc/thread-self/ns/net")
		if err == nil {
			defer home.Close()
			err = unix.Setns(int(p.ns.Fd()), unix.CLONE_NEWNET)
		}
		if err == nil {
			err = f()
			// A thread that ends takes with it the hosts that it once started.
			if unix.Setns(int(home.Fd()), unix.CLONE_NEWNET) == nil {
				runtime.UnlockOSThread()
			}
		}
		done <- err
	}()
	return <-done
}

// netAddrs reads the addresses at a JSONPath of an object, once it has any.
func (s terminal) netAddrs(object, path string) (addrs []netip.Addr) {
	s.t.Helper()
	for field := range strings.FieldsSeq(s.eventually(fmt.Sprintf("kubectl get %s -o jsonpath='{%s}' | grep .", object, path))) {
		a, err := netip.ParseAddr(field)
		check(s.t, err)
		addrs = append(addrs, a)
	}
	return addrs
}

func (s terminal) nodeAddrs() []netip.Addr {
	s.t.Helper()
	return s.netAddrs("nodes", `.items[0].status.addresses[?(@.type=="InternalIP")].address`)
}

// netLookup resolves a name in a pod, as a record of type a or aaaa.
func (s terminal) netLookup(pod, kind, name string) netip.Addr {
	s.t.Helper()
	out := s.eventually(fmt.Sprintf("kubectl exec %s -- nslookup -type=%s %s. | sed -n '/^Name:/,$s/^Address: *//p' | grep .", pod, kind, name))
	a, err := netip.ParseAddr(out)
	check(s.t, err)
	return a
}

// netService creates a Service that leads from a port, over TCP and UDP, to the
// whoami ports of the pods with the label run=POD. more is YAML for its spec.
func (s terminal) netService(name, pod string, port int, more string) {
	s.t.Helper()
	s.apply(fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {name: %s}, spec: {
		selector: {run: %s}, ipFamilyPolicy: PreferDualStack,
		ports: [{name: tcp, port: %d, targetPort: 7008}, {name: udp, port: %[3]d, targetPort: 7008, protocol: UDP}], %s}}`, name, pod, port, more))
}

func hostAddrs(h *testhost.Host) []netip.Addr { return []netip.Addr{h.IPv4, h.IPv6} }

func asRoot(t *testing.T, h *testhost.Host) terminal { return terminal{h.Root(), t} }

// serveNet does on a host what the server image does in a pod, until the test ends.
func serveNet(t *testing.T, h *testhost.Host) {
	t.Helper()
	serveNetTCP(t, h, "", netEchoPort, func(c *net.TCPConn) { _ = netEchoBack(c) })
	serveNetUDP(t, h, "", netEchoPort, func(data []byte, _ net.Addr) []byte { return data })
	serveNetWhoami(t, h, "", netWhoamiPort)
}

// netEchoBack hides the connection from io.Copy, which would hold a large pipe for it.
func netEchoBack(c net.Conn) error {
	_, err := io.Copy(struct{ io.Writer }{c}, struct{ io.Reader }{c})
	return err
}

// serveNetWhoami listens on one address, or with "" on all.
func serveNetWhoami(t *testing.T, h *testhost.Host, address string, port int) {
	t.Helper()
	whoami := func(_ []byte, client net.Addr) []byte {
		return fmt.Appendln(nil, h.Name, netip.MustParseAddrPort(client.String()).Addr())
	}
	serveNetTCP(t, h, address, port, func(c *net.TCPConn) { _, _ = c.Write(whoami(nil, c.RemoteAddr())) })
	serveNetUDP(t, h, address, port, whoami)
}

func serveNetUDP(t *testing.T, h *testhost.Host, address string, port int, answer func([]byte, net.Addr) []byte) {
	t.Helper()
	c, err := h.ListenPacket("udp", net.JoinHostPort(address, fmt.Sprint(port)))
	check(t, err)
	t.Cleanup(func() { c.Close() })
	go func() {
		buf := make([]byte, 1<<16)
		for n, from, err := c.ReadFrom(buf); err == nil; n, from, err = c.ReadFrom(buf) {
			_, _ = c.WriteTo(answer(buf[:n], from), from)
		}
	}()
}

func serveNetTCP(t *testing.T, h *testhost.Host, address string, port int, handle func(*net.TCPConn)) {
	t.Helper()
	l, err := h.Listen("tcp", net.JoinHostPort(address, fmt.Sprint(port)))
	check(t, err)
	t.Cleanup(func() { l.Close() })
	go func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			go func() {
				defer c.Close()
				defer context.AfterFunc(t.Context(), func() { c.Close() })()
				handle(c.(*net.TCPConn))
			}()
		}
	}()
}

// netDial gives a connection that waits this long for anything, and sends no
// keepalives.
func netDial(from netPlace, network string, to netip.Addr, port int, wait time.Duration) (c net.Conn, err error) {
	err = from.Do(func() error {
		c, err = (&net.Dialer{Timeout: wait, KeepAlive: -1}).Dial(network, netip.AddrPortFrom(to, uint16(port)).String())
		return err
	})
	if err != nil {
		return nil, err
	}
	return c, c.SetDeadline(time.Now().Add(wait))
}

// netConnect is netDial for a connection that must open, and last the test.
func netConnect(t *testing.T, from netPlace, network string, to netip.Addr, port int) net.Conn {
	t.Helper()
	c, err := netDial(from, network, to, port, patience)
	check(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}

// netAsk returns what a whoami port says: "SERVER CLIENT-ADDRESS".
func netAsk(from netPlace, network string, to netip.Addr, port int, wait time.Duration) (string, error) {
	c, err := netDial(from, network, to, port, wait)
	if err != nil {
		return "", err
	}
	defer c.Close()
	if udp, ok := c.(*net.UDPConn); ok {
		if err := netHearErrors(udp, to); err != nil {
			return "", err
		}
		if _, err := io.WriteString(c, "?"); err != nil {
			return "", err
		}
	}
	buf := make([]byte, 256)
	n, err := c.Read(buf)
	return strings.TrimSpace(string(buf[:n])), err
}

// netHearErrors makes a socket report "unreachable", which Linux otherwise keeps to itself.
func netHearErrors(c *net.UDPConn, to netip.Addr) error {
	level, option := unix.SOL_IP, unix.IP_RECVERR
	if to.Is6() {
		level, option = unix.SOL_IPV6, unix.IPV6_RECVERR
	}
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, 1) })
	return errors.Join(controlErr, err)
}

// awaitAnswer waits, over TCP and UDP, until server answers and has seen the
// client's address. The zero address stands for any.
func awaitAnswer(t *testing.T, from netPlace, to netip.Addr, port int, server string, client netip.Addr) {
	t.Helper()
	for _, network := range netTransports {
		waitFor(t, func() error {
			got, err := netAsk(from, network, to, port, 2*time.Second)
			if name, seen, _ := strings.Cut(got, " "); name != server || client.IsValid() && seen != client.String() {
				return fmt.Errorf("%s to %s port %d: got %q, %v; want %s to see %v", network, to, port, got, err, server, client)
			}
			return nil
		})
	}
}

// awaitFailure waits, over TCP and UDP, until a client gets this error.
func awaitFailure(t *testing.T, from netPlace, to netip.Addr, port int, want error) {
	t.Helper()
	for _, network := range netTransports {
		waitFor(t, func() error {
			if got, err := netAsk(from, network, to, port, 2*time.Second); !errors.Is(err, want) {
				return fmt.Errorf("%s to %s port %d: got %q, %v; want %v", network, to, port, got, err, want)
			}
			return nil
		})
	}
}

func netRandom(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.Read(data) // never fails
	return data
}

// netEcho sends random bytes to an echo port, and checks what comes back.
func netEcho(c net.Conn, size int) error {
	sent, got := netRandom(size), make([]byte, size)
	written := make(chan error, 1)
	go func() {
		_, err := c.Write(sent)
		written <- err
	}()
	if n, err := io.ReadFull(c, got); err != nil {
		return fmt.Errorf("after %d of %d bytes from %s: %w", n, size, c.RemoteAddr(), err)
	}
	if !bytes.Equal(sent, got) {
		return fmt.Errorf("the %d bytes came back from %s changed", size, c.RemoteAddr())
	}
	return <-written
}
