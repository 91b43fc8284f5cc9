//go:build e2e

package e2e

import (
	"fmt"
	"net/http"
	"testing"

	"kelp/test/images"
	"kelp/test/testhost"
)

// The drivers' rules are tested without a cluster, in internal/host/net/uplink.

// servePage serves the client's address on port 80 of a new host.
func servePage(t *testing.T) *testhost.Host {
	t.Helper()
	host := newHost(t)
	listener, err := host.Listen("tcp", ":80")
	check(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, _ = fmt.Fprint(w, "hello ", r.RemoteAddr)
		}))
	}()
	return host
}

// reachesOutside pulls an image, and fetches a page by name from a pod. The host itself stays closed.
func (s terminal) reachesOutside(driver string) {
	s.t.Helper()
	outside := servePage(s.t)
	s.prints("kelp status", driver)
	s.startPod("client", "registry.test/toolbox:1")
	s.eventually("kubectl exec client -- wget -qO- "+outside.DNSName(), "hello "+s.Host.IPv4.String())
	s.equals("kelp status -o json | jq '.flows.limit > 0'", "true")
	serveNetWhoami(s.t, s.Host, "", netWhoamiPort)
	check(s.t, netDenied(closedPort, s.startNetPods("prober")[0], s, netWhoamiPort, s.Host.IPv4))
	s.prints("kelp status", "add 7008 to network.hostLoopbackPorts")
}

func TestPastaDriver(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{
		config:  "network: {driver: pasta}\n",
		prepare: func(s terminal) { check(t, s.Host.OfferTun(t.Context())) },
	})
	s.reachesOutside("pasta")
	s.run("kelp down")
	s.awaitNoProcess()
}

// lxcNet does what LXC's package and its lxc-net service would, on one host.
const lxcNet = `
install -m 4755 "$1"/usr/libexec/lxc/lxc-user-nic "$3/lxc-user-nic"
cp -r "$2"/usr/lib/*-linux-gnu /run/liblxc
echo /run/liblxc >/etc/ld.so.conf.d/lxc.conf
mount --no-mtab -t tmpfs cache /var/cache/ldconfig
ldconfig -X
mkdir -p /etc/lxc
: >/etc/lxc/lxc-usernet

# lxc-user-nic looks for the bridge in sysfs, which so far is the machine's.
mkdir /run/sys
mount --no-mtab -t sysfs sysfs /run/sys
for dir in class/net devices/virtual/net; do mount --no-mtab --bind /run/sys/$dir /sys/$dir; done
ip link add lxcbr0 up type bridge
ip address add 10.0.3.1/24 dev lxcbr0
echo 1 >/proc/sys/net/ipv4/ip_forward
nft 'table ip lxc { chain out { type nat hook postrouting priority srcnat; ip saddr 10.0.3.0/24 masquerade; }; }'
printf '%s\n' 'interface lxcbr0' 'start 10.0.3.2' 'end 10.0.3.99' 'opt router 10.0.3.1' 'opt subnet 255.255.255.0' 'lease_file /run/leases' >/run/udhcpd.conf
setsid -f busybox udhcpd -f -a 10 /run/udhcpd.conf >/dev/null 2>&1`

func TestLXCUserNICDriver(t *testing.T) {
	t.Parallel()
	program, err := images.Unpacked(t.Context(), "liblxc-common")
	check(t, err)
	library, err := images.Unpacked(t.Context(), "liblxc1")
	check(t, err)
	s := newCluster(t, clusterSpec{
		config: "network: {driver: lxc-user-nic}\n",
		prepare: func(s terminal) {
			s.run("mkdir -p bin")
			asRoot(t, s.Host).run(lxcNet, program, library, s.Path("bin"))
			s.fails(upCommand+" --config kelp.yaml", "network.driver lxc-user-nic", "/etc/lxc/lxc-usernet needs a line")
			s.awaitNoProcess()
			asRoot(t, s.Host).run("echo ann veth lxcbr0 1 >/etc/lxc/lxc-usernet")
		},
	})
	s.reachesOutside("lxc-user-nic")
}
