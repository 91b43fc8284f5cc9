//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"
)

func TestNetEgress(t *testing.T) {
	t.Parallel()
	s, far := dualStack.join(t), newHost(t)
	pod := s.startNetPods("client")[0]
	serveNet(t, far)
	// counter speaks only after the client's last byte; resetter hangs up rudely;
	// witness tells how its connection ended.
	const counter, resetter, witness, closed = 7101, 7102, 7103, 7104
	serveNetTCP(t, far, "", counter, func(c *net.TCPConn) {
		n, err := io.Copy(io.Discard, c)
		_, _ = fmt.Fprint(c, n, err)
	})
	serveNetTCP(t, far, "", resetter, func(c *net.TCPConn) {
		_, _ = c.Read(make([]byte, 1))
		_ = c.SetLinger(0)
	})
	endings := make(chan error, 2)
	serveNetTCP(t, far, "", witness, func(c *net.TCPConn) { endings <- netEchoBack(c) })

	var idle []net.Conn
	for i, to := range hostAddrs(far) {
		idle = append(idle, netConnect(t, pod, "tcp", to, netEchoPort))
		step := func(name string, f func(t *testing.T)) { t.Run([]string{"IPv4 ", "IPv6 "}[i]+name, f) }
		step("comes from the host", func(t *testing.T) {
			if got := s.in(t).netLookup("client", []string{"a", "aaaa"}[i], far.DNSName()); got != to {
				t.Errorf("%s resolves to %s", far.DNSName(), got)
			}
			awaitAnswer(t, pod, to, netWhoamiPort, far.Name, hostAddrs(s.Host)[i])
		})
		step("refused", func(t *testing.T) {
			if _, err := netDial(pod, "tcp", to, closed, patience); !errors.Is(err, syscall.ECONNREFUSED) {
				t.Errorf("connect itself should be refused: %v", err)
			}
			awaitFailure(t, pod, to, closed, syscall.ECONNREFUSED)
		})
		step("half-close", func(t *testing.T) {
			c := netConnect(t, pod, "tcp", to, counter).(*net.TCPConn)
			_, err := c.Write(netRandom(1 << 20))
			check(t, errors.Join(err, c.CloseWrite()))
			if got, err := io.ReadAll(c); string(got) != "1048576 <nil>" || err != nil {
				t.Errorf("got %q, %v", got, err)
			}
		})
		step("reset by the peer", func(t *testing.T) {
			c := netConnect(t, pod, "tcp", to, resetter)
			if err := netEcho(c, 1); !errors.Is(err, syscall.ECONNRESET) {
				t.Errorf("got %v", err)
			}
		})
		step("reset by the pod", func(t *testing.T) {
			c := netConnect(t, pod, "tcp", to, witness).(*net.TCPConn)
			check(t, errors.Join(netEcho(c, 1), c.SetLinger(0), c.Close()))
			select {
			case err := <-endings:
				if !errors.Is(err, syscall.ECONNRESET) {
					t.Errorf("the peer got %v", err)
				}
			case <-time.After(patience):
				t.Error("the peer's connection stays open")
			}
		})
		step("datagrams of every size", func(t *testing.T) {
			for _, size := range []int{1, 1472, 1473, 9000, 65507} {
				waitFor(t, func() error {
					c, err := netDial(pod, "udp", to, netEchoPort, 2*time.Second)
					if err != nil {
						return err
					}
					defer c.Close()
					return netEcho(c, size)
				})
			}
		})
		step("ping", func(t *testing.T) {
			s.in(t).eventually("kubectl exec client -- ping -c 1 -W 5 "+to.String(), "1 packets received")
		})
	}

	s.step("idle connections live", func(s terminal) {
		// Longer than the agent gives a handshake.
		time.Sleep(12 * time.Second)
		for _, c := range idle {
			check(s.t, c.SetDeadline(time.Now().Add(patience)))
			check(s.t, netEcho(c, 8<<20))
		}
	})
	s.step("unreachable", func(s terminal) {
		for _, to := range hostAddrs(far) {
			asRoot(s.t, s.Host).run(`ip route add unreachable "$1"`, to.String())
			awaitFailure(s.t, pod, to, netWhoamiPort, syscall.EHOSTUNREACH)
			asRoot(s.t, s.Host).run(`ip route del unreachable "$1"`, to.String())
		}
	})
	s.step("denied ranges", func(s terminal) {
		denied, excepted := netip.MustParseAddr("198.51.100.1"), netip.MustParseAddr("198.51.100.2")
		asRoot(s.t, far).run("ip address add 198.51.100.1 dev eth0; ip address add 198.51.100.2 dev eth0")
		asRoot(s.t, s.Host).run(`ip route replace 198.51.100.0/24 via "$1"`, far.IPv4.String())
		for _, allowed := range []struct {
			from netPlace
			to   netip.Addr
		}{{s, denied}, {pod, excepted}} {
			_, err := netAsk(allowed.from, "tcp", allowed.to, netWhoamiPort, patience)
			check(s.t, err)
		}
		awaitFailure(s.t, pod, denied, netWhoamiPort, syscall.EHOSTUNREACH)
	})
}

func TestNetHostLoopback(t *testing.T) {
	t.Parallel()
	s := dualStack.join(t)
	pod := s.startNetPods("client")[0]
	const unlisted = 7105
	for kind, loopback := range map[string]netip.Addr{"a": netLoopback, "aaaa": netip.IPv6Loopback()} {
		serveNetWhoami(t, s.Host, loopback.String(), netWhoamiPort)
		serveNetWhoami(t, s.Host, loopback.String(), unlisted)
		host := s.netLookup("client", kind, "host.kelp.internal")
		awaitAnswer(t, pod, host, netWhoamiPort, s.Host.Name, loopback)
		awaitAnswer(t, s, loopback, unlisted, s.Host.Name, loopback)
		awaitFailure(t, pod, host, unlisted, syscall.ECONNREFUSED)
	}
	// The host's other addresses have the same ports open.
	for _, own := range hostAddrs(s.Host) {
		serveNetWhoami(t, s.Host, own.String(), netWhoamiPort)
		serveNetWhoami(t, s.Host, own.String(), unlisted)
		check(t, closedPort.check(netProbe{pod, own, unlisted}, netProbe{pod, own, netWhoamiPort}))
		awaitAnswer(t, s, own, unlisted, s.Host.Name, own)
	}
}

func TestNetDualStackServices(t *testing.T) {
	t.Parallel()
	s := dualStack.join(t)
	pods := s.startNetPods("client", "web")
	client, web := pods[0], pods[1]
	if len(client.addrs) != 2 {
		t.Fatalf("the pod has %v", client.addrs)
	}
	s.netService("web", "web", 9, "")
	for i, kind := range []string{"a", "aaaa"} {
		service := s.netLookup("client", kind, "web.$NAMESPACE.svc.cluster.local")
		awaitAnswer(t, client, web.addrs[i], netWhoamiPort, "web", client.addrs[i])
		awaitAnswer(t, client, service, 9, "web", client.addrs[i])
		awaitAnswer(t, web, service, 9, "web", anyClient)
	}
}
