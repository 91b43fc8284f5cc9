//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"kelp/test/testhost"
)

// netFileLimit is the limit on descriptors of the user whose cluster is
// flooded. It is low so that a small flood goes past what the agent can hold.
const netFileLimit = 2048

// TestNetFaults disturbs one cluster and its host in several ways, in turn.
func TestNetFaults(t *testing.T) {
	t.Parallel()
	far := newHost(t)
	serveNet(t, far)
	// Behind the VPN are the ranges that kelp would take by default.
	behindVPN := []netip.Addr{netip.MustParseAddr("10.244.0.2"), netip.MustParseAddr("10.96.0.10")}
	s := newCluster(t, clusterSpec{flags: "--publish-address 0.0.0.0", prepare: func(s terminal) {
		for _, a := range behindVPN {
			asRoot(t, far).run(`ip address add "$1" dev eth0`, a.String())
			asRoot(t, s.Host).run(`ip route add "$1" via "$2"`, netip.PrefixFrom(a, 16).Masked().String(), far.IPv4.String())
		}
		check(t, s.Host.Sysctl("net/ipv4/ip_unprivileged_port_start=80"))
		s.run(fmt.Sprintf("ulimit -n %d; %s --config kelp.yaml --publish-address 0.0.0.0", netFileLimit, upCommand))
	}})
	s.netPolicy("closed", "podSelector: {matchLabels: {run: closed}}")
	// From here on kubectl works only if its way to the API is apart from pods' traffic.
	pods := s.startNetPods("web {containerPort: 7007, hostPort: 17007}", "flooder "+netHostPort(6443, ""), "closed")
	web, flooder, closed := pods[0], pods[1], pods[2]
	s.netService("web", "web", 80, "type: LoadBalancer, externalTrafficPolicy: Local")
	works := func(s terminal, host netip.Addr) {
		s.t.Helper()
		awaitAnswer(s.t, web, far.IPv4, netWhoamiPort, far.Name, host)
		awaitAnswer(s.t, far, host, 80, "web", far.IPv4)
	}

	s.step("a low port works where the host permits it", func(s terminal) { works(s, s.Host.IPv4) })
	s.step("a pod with the API's port gets its own clients", func(s terminal) {
		awaitAnswer(s.t, s, netLoopback, 6443, "flooder", anyClient)
		awaitAnswer(s.t, far, s.Host.IPv4, 6443, "flooder", far.IPv4)
	})
	s.step("the ranges step aside from a VPN", func(s terminal) {
		for _, a := range behindVPN {
			if got, err := netAsk(web, "tcp", a, netWhoamiPort, patience); got != fmt.Sprint(far.Name, " ", s.Host.IPv4) {
				s.t.Errorf("%s: got %q, %v", a, got, err)
			}
		}
	})

	streams := func(t *testing.T) []net.Conn {
		conns := []net.Conn{netConnect(t, web, "tcp", far.IPv4, netEchoPort), netConnect(t, far, "tcp", s.Host.IPv4, 17007)}
		check(t, errors.Join(netEcho(conns[0], 1), netEcho(conns[1], 1)))
		return conns
	}
	echoAll := func(conns []net.Conn, size int) error {
		errs := make([]error, len(conns))
		var wg sync.WaitGroup
		for i, c := range conns {
			wg.Go(func() { errs[i] = netEcho(c, size) })
		}
		wg.Wait()
		return errors.Join(errs...)
	}
	s.step("bytes arrive intact under loss", func(s terminal) {
		check(s.t, errors.Join(far.SetLoss(5), s.Host.SetLoss(5)))
		check(s.t, echoAll(streams(s.t), 2<<20))
		check(s.t, errors.Join(far.SetLoss(0), s.Host.SetLoss(0)))
	})
	s.step("and across a partition", func(s terminal) {
		conns := streams(s.t)
		check(s.t, testhost.Partition(far, s.Host))
		done := make(chan error, 1)
		go func() { done <- echoAll(conns, 16<<20) }()
		if _, err := netDial(web, "tcp", far.IPv4, netEchoPort, 2*time.Second); !os.IsTimeout(err) {
			s.t.Errorf("a pod's connect to a host that is cut off should get no answer: %v", err)
		}
		if len(done) > 0 {
			s.t.Fatalf("the transfers ended during the partition: %v", <-done)
		}
		check(s.t, testhost.Heal(far, s.Host))
		check(s.t, <-done)
	})

	s.step("one pod's flood leaves room for the rest", func(s terminal) {
		before := s.component("agent")
		othersWork := func() {
			s.t.Helper()
			s.equals("kubectl exec web -- echo alive", "alive")
			works(s, s.Host.IPv4)
			s.netLookup("web", "a", far.DNSName())
		}
		var held []net.Conn
		release := func() {
			for _, c := range held {
				c.Close()
			}
			held = nil
		}
		defer release()
		for range netFileLimit {
			if c, err := netDial(flooder, "tcp", far.IPv4, netEchoPort, patience); err == nil {
				held = append(held, c)
			} else if !errors.Is(err, syscall.ECONNREFUSED) {
				s.t.Fatalf("connection %d: %v", len(held), err)
			}
		}
		if len(held) < netFileLimit/16 || len(held) == netFileLimit {
			s.t.Fatalf("the pod got %d of %d connections", len(held), netFileLimit)
		}
		othersWork()
		release()

		datagram := netRandom(1000)
		for range netFileLimit {
			c, err := netDial(flooder, "udp", far.IPv4, netEchoPort, patience)
			check(s.t, err)
			held = append(held, c)
			for range 20 {
				_, _ = c.Write(datagram) // may be refused
			}
		}
		othersWork()
		if after := s.component("agent"); after != before {
			s.t.Errorf("the agent was %+v, and is %+v", before, after)
		}
	})

	kill := func(s terminal, name string) {
		s.t.Helper()
		check(s.t, s.Host.Signal(s.component(name).PID, syscall.SIGKILL))
	}
	s.step("ports come back after the agent is killed", func(s terminal) {
		kill(s, "agent")
		s.eventually("kubectl get --raw /readyz")
		works(s, s.Host.IPv4)
	})
	s.step("ports and policies hold while the node restarts", func(s terminal) {
		open := streams(s.t)
		// The new kube-proxy writes all its rules at once, and these are more than
		// fit in one transaction.
		var ports []string
		for port := range 1000 {
			ports = append(ports, fmt.Sprintf("{name: p%d, port: %[1]d, targetPort: 7008}", port+1))
		}
		s.apply("{apiVersion: v1, kind: Service, metadata: {name: wide}, spec: {selector: {run: web}, ports: [" + strings.Join(ports, ", ") + "]}}")
		wide := s.netAddrs("service wide", ".spec.clusterIP")[0]
		waitFor(s.t, func() error {
			_, err := netAsk(flooder, "tcp", wide, 1000, netSilence)
			return err
		})
		kill(s, "node")
		// The port opens only once the new process has taken over.
		s.netService("late", "web", 17008, "type: LoadBalancer")
		waitFor(s.t, func() error {
			check(s.t, netDenied(dropped, web, closed, netWhoamiPort, closed.addrs...))
			_, err := netAsk(far, "tcp", s.Host.IPv4, 17008, netSilence)
			return err
		})
		check(s.t, netDenied(dropped, web, closed, netWhoamiPort, closed.addrs...))
		check(s.t, echoAll(open, 1))
	})

	s.step("the host moves to another address, route and resolver", func(s terminal) {
		moved, router, beyond := netip.MustParseAddr("203.0.113.2"), netip.MustParseAddr("203.0.113.1"), netip.MustParseAddr("203.0.113.200")
		asRoot(s.t, far).run(`ip address add "$1/25" dev eth0; ip address add "$2" dev lo`, router.String(), beyond.String())
		asRoot(s.t, s.Host).run(`ip -4 address flush dev eth0; ip address add "$1/25" dev eth0; ip route add default via "$2"`, moved.String(), router.String())
		stub, err := s.Host.ServeDNS("127.0.0.53:53")
		check(s.t, err)
		defer stub.Close()
		stub.Set("beyond.test", beyond)
		check(s.t, s.Host.WriteFile("/etc/resolv.conf", "nameserver 127.0.0.53\n", 0o644))

		if got, err := netAsk(web, "tcp", s.netLookup("web", "a", "beyond.test"), netWhoamiPort, patience); got != fmt.Sprint(far.Name, " ", moved) {
			s.t.Errorf("got %q, %v", got, err)
		}
		awaitAnswer(s.t, web, router, netWhoamiPort, far.Name, moved)
		awaitAnswer(s.t, far, moved, 80, "web", router)
		s.eventually("kelp status -o json | jq -r '.ports[].url'", "http://"+moved.String()+":80\n")
	})
}
