package uplink

import (
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"

	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
)

// The kernel takes a long list of rules only in parts.
func TestLongestRuleList(t *testing.T) {
	settings := config.Network{Driver: config.DriverSlirp4netns}
	for i := range byte(128) {
		settings.DenyEgress = append(settings.DenyEgress, netip.PrefixFrom(netip.AddrFrom4([4]byte{192, 0, 2, 127 - i}), 32))
		settings.AllowEgress = append(settings.AllowEgress, netip.PrefixFrom(netip.AddrFrom4([4]byte{192, 0, 2, 128 + i}), 32))
	}
	r := newRig(t, rigOptions{Network: settings, prepare: offerTun})
	r.serve(r.peer, 7, echo)
	r.fails(syscall.EHOSTUNREACH)(r.fromPod("tcp", at(r.peer.IPv4, 7)))
	r.reaches("tcp", at(r.peer.IPv6, 7))
}

func offerTun(r *rig) { r.check(r.host.OfferTun(r.Context())) }

// hide makes programs vanish from the host.
func (r *rig) hide(programs string) {
	r.root("for p in " + programs + "; do mount --no-mtab --bind /dev/null $(command -v $p); done")
}

func TestTapDrivers(t *testing.T) {
	t.Parallel()
	for _, driver := range tapDrivers {
		t.Run(string(driver), func(t *testing.T) {
			r := newRig(t, rigOptions{Network: config.Network{Driver: driver, PublishAddress: netip.IPv6Unspecified()}, prepare: offerTun})
			r.awaitLog(string(driver) + " works")
			r.serve(r.peer, 7, echo)
			// The data goes one way, since a pasta of 2023 stalls on a long echo.
			r.serve(r.peer, 19, func(conn *net.TCPConn) { _, _ = io.Copy(conn, noise(1, 1<<20)) })
			want := must(digest(noise(1, 1<<20)))(t)
			for _, peer := range r.peerAddresses() {
				if got, err := digest(io.LimitReader(must(r.fromPod("tcp", at(peer, 19)))(t), 1<<20)); got != want {
					t.Errorf("from %s: got %s, %v; want %s", peer, got, err, want)
				}
				r.serveUDP(r.peer, at(peer, 7), echoUDP)
				r.reaches("udp", at(peer, 7))
			}
			r.lookUp("peer.test", r.peer.IPv4)
			r.checkRealClients()
			r.serve(r.node, nodefs.APIPort, echo)
			r.hears("hello\n")(r.dial(r.user, "tcp", anyone, at(loopback4, apiPort)))

			r.signal(outLink, syscall.SIGKILL)
			r.reaches("tcp", at(r.peer.IPv4, 7))
		})
		t.Run(string(driver)+" reach", func(t *testing.T) {
			settings := reachSettings
			settings.Driver = driver
			r := newRig(t, rigOptions{Network: settings, prepare: offerTun})
			r.checkReach()
			// To these programs, their own address would be the host's loopback.
			r.fails(syscall.EHOSTUNREACH)(r.fromPod("tcp", at(tapWays[0].Router, 5433)))
			r.fails(syscall.EACCES)(r.fromPod("tcp", at(tapWays[1].Router, 5433)))
		})
	}
}

func TestFallback(t *testing.T) {
	t.Parallel()
	for want, hidden := range map[string]string{"pasta": "", "slirp4netns": "pasta"} {
		t.Run(want, func(t *testing.T) {
			r := newRig(t, rigOptions{NoTProxy: true, prepare: func(r *rig) {
				offerTun(r)
				r.hide(hidden)
			}})
			if r.Driver != want || len(r.Notes) != 1 || !strings.Contains(r.Notes[0], "through "+want+", which is slower") {
				t.Errorf("got the driver %s and the notes %q, want %s and a word on it", r.Driver, r.Notes, want)
			}
			r.serve(r.peer, 7, echo)
			r.reaches("tcp", at(r.peer.IPv4, 7))
		})
	}
}

func TestDriverRefusals(t *testing.T) {
	t.Parallel()
	bare := func(r *rig) {
		offerTun(r)
		r.hide("pasta slirp4netns")
	}
	noTun := func(r *rig) {
		offerTun(r)
		r.check(os.Chmod(r.host.ProcDir(1)+"/root/dev/net/tun", 0o600))
	}
	for want, o := range map[string]rigOptions{
		"install pasta or slirp4netns, or ask":     {NoTProxy: true, prepare: bare},
		"need /dev/net/tun: permission denied); a": {NoTProxy: true, prepare: noTun},
		"the kernel has no nftables tproxy":        {NoTProxy: true, Network: config.Network{Driver: config.DriverBuiltin}, prepare: offerTun},
		"network.driver pasta: pasta is not on":    {Network: config.Network{Driver: config.DriverPasta}, prepare: bare},
		"network.driver slirp4netns: pasta and sl": {Network: config.Network{Driver: config.DriverSlirp4netns}, prepare: noTun},
	} {
		t.Run(want, func(t *testing.T) {
			if got := startKeeper(t, o).Failure; !strings.Contains(got, want) {
				t.Errorf("got %q", got)
			}
		})
	}
}
