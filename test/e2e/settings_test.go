//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"
)

// configureLive writes kelp.yaml for two nodes, with the YAML of more fields of network and images.
func (s terminal) configureLive(network, images string) {
	s.t.Helper()
	s.write("kelp.yaml", fmt.Sprintf("apiVersion: kelp/v1\nnodes: 2\nnetwork: {%s}\nimages: {%s}\n", network, images))
}

// applies runs a script with kelp up, which must say that it has applied each of want.
func (s terminal) applies(script string, want ...string) {
	s.t.Helper()
	r := s.try(script)
	_, applied, _ := strings.Cut(r.stderr, "Applied with no restart: ")
	if applied, _, _ = strings.Cut(applied, "\n"); r.code != 0 || !containsAll(applied, want) {
		fatalf(s.t, "%v\nwant it to apply %q", r, want)
	}
}

// restart kills a process of the first node, and waits for its successor.
func (s terminal) restart(name string) {
	s.t.Helper()
	old := s.component(name)
	check(s.t, s.Host.Signal(old.PID, syscall.SIGKILL))
	waitFor(s.t, func() error {
		if now := s.component(name); now.Restarts == old.Restarts || now.State != "running" {
			return fmt.Errorf("%s is %+v", name, now)
		}
		return nil
	})
}

func wantReset(t *testing.T, c net.Conn) {
	t.Helper()
	if err := netEcho(c, 1); !errors.Is(err, syscall.ECONNRESET) && !errors.Is(err, syscall.EPIPE) {
		fatalf(t, "the connection to %s got %v, and should have been reset", c.RemoteAddr(), err)
	}
}

func TestSettingsChangeOnARunningCluster(t *testing.T) {
	t.Parallel()
	s, peer := newUser(t, newHost(t), "ann", ordinary), newHost(t)
	s.reportOnFailure()
	serveNet(t, peer)
	serveNetTCP(t, s.Host, "127.0.0.1", 7100, func(c *net.TCPConn) { _ = netEchoBack(c) })
	var proxy tunnelProxy
	serveHTTP(t, s.Host, "127.0.0.1:3128", &proxy)
	s.write("ca.crt", reg.CA)
	up, loopback := upCommand+" --config kelp.yaml", netip.MustParseAddr("127.0.0.1")
	registries := fmt.Sprintf("%s: {ca: ca.crt}", reg.TLS)
	images := "registries: {" + registries + "}"
	s.configureLive("", images)
	s.run(up)
	pods := append(s.startNetPodsOn(s, "kelp", "one"), s.startNetPodsOn(s, "kelp-2", "two {containerPort: 7007, hostPort: 7207}")...)
	s.netService("web", "one", 7200, "type: LoadBalancer")
	awaitAnswer(t, s.User, loopback, 7200, "one", netip.Addr{})
	const containers = "kubectl get pod one two -o jsonpath='{..containerID} {..restartCount}'"
	const balancer = "kelp status -o json | jq -r '.ports[] | select(.port == 7200) | .url'"
	const published = "kelp status -o json | jq -r '.ports[].addresses[]?'"
	before := s.run(containers)
	changesNothing := func(s terminal) {
		s.t.Helper()
		s.equals(upCommand+" 2>&1 | grep -v ^Starting", `Cluster "kelp" is already running; its context is kelp-kelp.`)
	}
	// pulls checks that the named node can pull an image.
	pulled := 0
	pulls := func(s terminal, node, image string) {
		s.t.Helper()
		pulled++
		s.pull(fmt.Sprint("pull-", pulled), image, "nodeName: "+node+"\nterminationGracePeriodSeconds: 0")
		s.await(fmt.Sprint("--for=condition=Ready pod/pull-", pulled))
	}

	s.step("the publish address", func(s terminal) {
		s.applies(upCommand+" --publish-address "+s.Host.IPv4.String(), "network.publishAddress")
		awaitAnswer(s.t, peer, s.Host.IPv4, 7200, "one", netip.Addr{})
		s.prints(published, s.Host.IPv4.String()+":7200")
		s.eventually(balancer, s.Host.IPv4.String())
		remote := netConnect(s.t, peer, "tcp", s.Host.IPv4, 7207)
		check(s.t, netEcho(remote, 1))
		changesNothing(s)
		check(s.t, netEcho(remote, 1))

		s.applies(up, "network.publishAddress")
		wantReset(s.t, remote)
		s.eventually(balancer, "127.0.0.1")
	})

	network := "portMappings: [{port: 7200, hostPort: 7300}, {port: 7207, hostPort: 7307}], hostLoopbackPorts: [7100]"
	s.step("port mappings, the host's loopback and egress", func(s terminal) {
		s.configureLive(network, images)
		s.applies(up, "network.portMappings", "network.hostLoopbackPorts")
		awaitAnswer(s.t, s.User, loopback, 7300, "one", netip.Addr{})
		awaitFailure(s.t, s.User, loopback, 7200, syscall.ECONNREFUSED)
		host := s.netLookup("one", "a", "host.kelp.internal")
		var ending []net.Conn
		lasting := []net.Conn{netConnect(s.t, s.User, "tcp", loopback, 7307)}
		for _, pod := range pods {
			ending = append(ending, netConnect(s.t, pod, "tcp", peer.IPv4, netEchoPort))
			lasting = append(lasting, netConnect(s.t, pod, "tcp", host, 7100))
		}
		network += fmt.Sprintf(", denyEgress: [%s/32]", peer.IPv4)
		s.configureLive(network, images)
		s.applies(up, "network.denyEgress")
		for _, c := range ending {
			wantReset(s.t, c)
		}
		for _, c := range lasting {
			check(s.t, netEcho(c, 1))
		}
	})

	s.step("a setting that fails changes nothing", func(s terminal) {
		s.write("bad.crt", "no certificate")
		open := netConnect(s.t, s.User, "tcp", loopback, 7307)
		// Each also drops the other settings, which must not come about.
		for _, c := range []struct{ network, images, want string }{
			{"portMappings: [{port: 7200, hostPort: 7100}]", images, "network.portMappings[0]: 127.0.0.1:7100 is taken by another program"},
			{"portMappings: [{port: 7200, hostPort: 80}]", images, "network.portMappings[0]: the host allows this user ports from 1024 up"},
			{"publishAddress: " + peer.IPv4.String(), images, "network.publishAddress: the host has no address " + peer.IPv4.String()},
			{"", "registries: {a.test: {ca: bad.crt}}", "images.registries.a.test.ca: " + s.Path("bad.crt") + " holds no PEM certificate"},
			// The first node takes this one, and must give it back when the second cannot.
			{"portMappings: [{port: 7207, hostPort: 7200}]", images, "node kelp-2: network.portMappings[0]: 127.0.0.1:7200 is taken by the node kelp"},
		} {
			s.configureLive(c.network, c.images)
			s.fails(up, c.want, "The old settings stay in force")
		}
		check(s.t, netEcho(open, 1))
		s.prints(published, "127.0.0.1:7300")
		s.equals("jq -c .config.network.hostLoopbackPorts "+stateDir+"/clusters/kelp{,-2}/cluster.json", "[7100]\n[7100]")
		awaitFailure(s.t, pods[0], peer.IPv4, netWhoamiPort, syscall.EHOSTUNREACH)

		// Init finds no way to write the node's settings, after the check has passed.
		s.run("kelp shell -- sh -c 'cd /etc/kelp; mv settings.json kept; mkdir -p settings.json/x'")
		s.configureLive("", images)
		s.fails(up, "settings.json", "The old settings stay in force")
		s.run("kelp shell -- sh -c 'cd /etc/kelp; rm -r settings.json; mv kept settings.json'")
		const socket = "/kelp/sockets/containerd.settings.sock"
		s.run("kelp shell -- mv $1 $1.away", socket)
		s.fails(up, "the containerd process does not acknowledge the settings", "The old settings stay in force")
		s.run("kelp shell -- mv $1.away $1", socket)
		check(s.t, netEcho(open, 1))
		changesNothing(s)
	})

	proxied := reg.Host.IPv4.String()
	s.step("registries, the proxy and logins", func(s terminal) {
		images = fmt.Sprintf(`hostCredentials: true, registries: {%s, %s: {ca: ca.crt}, %s: {ca: ca.crt}, %s: {plainHTTP: true}, mirrored.test: {mirrors: ["http://%[4]s"]}}`,
			registries, reg.Private, proxied, reg.Plain)
		s.configureLive(network, images)
		s.applies("HTTPS_PROXY=http://127.0.0.1:3128 NO_PROXY="+reg.TLS+" "+up, "images.hostCredentials", "images.registries.mirrored.test.mirrors", "the proxy for pulls")
		s.dockerLogin()
		s.applies(upCommand, "the login for "+reg.Private)
		changesNothing(s)
		pulls(s, "kelp", "mirrored.test/server:1")
		pulls(s, "kelp", reg.Plain+"/server:1")
		pulls(s, "kelp-2", reg.Private+"/server:1")
		pulls(s, "kelp-2", proxied+"/server:1")
		if _, ok := proxy.asked.Load(proxied + ":443"); !ok {
			s.t.Error("the pull did not use the proxy, which a later shell had not set")
		}
		s.applies("HTTPS_PROXY= NO_PROXY= "+upCommand, "no proxy for pulls")
	})

	s.step("a process that restarts has the newest", func(s terminal) {
		s.restart("agent")
		s.restart("containerd")
		awaitAnswer(s.t, s.User, loopback, 7300, "one", netip.Addr{})
		awaitFailure(s.t, pods[0], peer.IPv4, netWhoamiPort, syscall.EHOSTUNREACH)
		pulls(s, "kelp", reg.Private+"/server:1")
	})

	s.step("two commands at once", func(s terminal) {
		s.run(`$1 --publish-address 127.0.0.2 & first=$!; $1 --publish-address 127.0.0.3; wait $first`, upCommand)
		s.equals("jq .config.network.publishAddress "+stateDir+"/clusters/kelp{,-2}/cluster.json | uniq -c | grep -c '2 .127.0.0.[23]'", "1")
	})

	s.step("what was applied lasts, and what was not is named", func(s terminal) {
		s.prints("mkdir src; "+up+" --mount ~/src:/src 2>&1", "need a restart and are not in force: mounts;", "Applied with no restart: network.publishAddress.")
		s.equals(containers, before)
		s.run("kelp down --now; " + upCommand)
		s.eventually(published, "127.0.0.1:7300")
		s.equals("jq -c '.config | [.mounts, .images.hostCredentials]' "+stateDir+"/clusters/kelp/cluster.json", "[null,true]")
	})
}
