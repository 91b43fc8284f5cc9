// Package testhost makes throwaway Linux hosts for tests and benchmarks.
//
// A Network is a bridge with a DNS server and no way out. A Host on it has its
// own network, mount, PID, UTS and IPC namespaces, and so its own addresses,
// process table, /etc, /run and /tmp; the rest of the file system is the
// machine's. A User on a host is an ordinary account with a home on disk.
//
// Making a network needs root. Several may exist at once, in any processes.
// Everything goes away on Close, or by itself when the process dies.
package testhost

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
)

// Every network uses these ranges, which are reserved for documentation.
var (
	Prefix4 = netip.MustParsePrefix("192.0.2.0/24")
	Prefix6 = netip.MustParsePrefix("2001:db8:7e57::/64")
)

// The router is each host's default route and name server. It answers
// "unreachable" for every address off the network.
var (
	Router4 = nth(Prefix4, 1)
	Router6 = nth(Prefix6, 1)
)

// Hosts are numbered from firstHost to lastHost, which leaves addresses on the
// network that nobody answers for.
const firstHost, lastHost = 10, 239

func nth(p netip.Prefix, n int) netip.Addr {
	b := p.Addr().AsSlice()
	b[len(b)-1] = byte(n)
	addr, _ := netip.AddrFromSlice(b)
	return addr
}

// Options configure a Network. The zero value is an ordinary LAN.
type Options struct {
	// MTU is that of every link. The default is 1500.
	MTU int
}

// Network is a set of hosts that reach each other and nothing else.
type Network struct {
	// DNS is the hosts' name server. It knows each host as NAME.test.
	DNS *DNS

	mtu    int
	slot   *slot
	router *holder

	mu    sync.Mutex
	hosts []*Host
}

// janitor holds the router's namespace, then removes the network's folder, so
// that the folder goes even when the test is killed. It tries again because
// the hosts' processes may still be dying.
const janitor = `echo; cat; for try in 1 2 3 4 5; do rm -rf --one-file-system "$1" && exit; sleep 1; done; exit 1`

// NewNetwork makes a network with no hosts.
func NewNetwork(opts Options) (_ *Network, err error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("making test hosts needs root (kelp itself does not): use `make test`, or `go test -exec sudo`")
	}
	n := &Network{mtu: opts.MTU}
	if n.mtu == 0 {
		n.mtu = 1500
	}
	if n.slot, err = claimSlot(); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(fmt.Errorf("make a test network: %w", err), n.Close())
		}
	}()
	if n.router, err = startHolder(syscall.CLONE_NEWNET, n.slot.lock, janitor, n.slot.dir); err != nil {
		return nil, err
	}
	if err := makeDir(n.binDir(), 0o755); err != nil {
		return nil, err
	}
	// Only a namespace that forwards says "unreachable"; it has no other link.
	if err := n.router.sysctl("net/ipv4/ip_forward=1", "net/ipv6/conf/all/forwarding=1",
		"net/ipv4/icmp_ratelimit=0", "net/ipv6/icmp/ratelimit=0"); err != nil {
		return nil, err
	}
	if err := n.router.ip(
		"link set lo up",
		fmt.Sprintf("link add lan address 02:00:00:00:00:01 mtu %d up type bridge mcast_snooping 0", n.mtu),
		fmt.Sprintf("address add %s/%d dev lan", Router4, Prefix4.Bits()),
		fmt.Sprintf("address add %s/%d dev lan nodad", Router6, Prefix6.Bits()),
	); err != nil {
		return nil, err
	}
	if n.DNS, err = serveDNS(n.router, ":53"); err != nil {
		return nil, err
	}
	return n, nil
}

// TB is the part of testing.TB that Start needs.
type TB interface {
	Helper()
	Cleanup(func())
	Error(args ...any)
	Fatal(args ...any)
	Skip(args ...any)
}

// NeedRoot skips a test that makes hosts, unless it runs as root.
func NeedRoot(t TB) {
	if t.Helper(); os.Geteuid() != 0 {
		t.Skip("it makes test hosts, which takes root; make test runs it")
	}
}

// Start makes a network with the named hosts that lasts as long as the test.
// It skips the test as NeedRoot does.
func Start(t TB, names ...string) (*Network, []*Host) {
	t.Helper()
	NeedRoot(t)
	n, err := NewNetwork(Options{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := n.Close(); err != nil {
			t.Error(err)
		}
	})
	hosts := make([]*Host, len(names))
	for i, name := range names {
		if hosts[i], err = n.AddHost(name); err != nil {
			t.Fatal(err)
		}
	}
	return n, hosts
}

// Dir is a folder on disk that the machine and every host see at the same
// path. It is removed with the network.
func (n *Network) Dir() string { return n.slot.dir }

func (n *Network) binDir() string { return filepath.Join(n.Dir(), "bin") }

// Install copies a program to a folder on every host's PATH, and returns its
// path there. Hosts cannot see the machine's /tmp, nor their users root's home.
func (n *Network) Install(program, name string) (string, error) {
	path := filepath.Join(n.binDir(), name)
	return path, copyFile(program, path, 0o755)
}

// Close kills every process on every host and removes all files.
func (n *Network) Close() error {
	n.mu.Lock()
	hosts := slices.Clone(n.hosts)
	n.mu.Unlock()
	var errs []error
	for _, h := range hosts {
		errs = append(errs, h.Close())
	}
	if n.DNS != nil {
		errs = append(errs, n.DNS.Close())
	}
	if n.router != nil {
		errs = append(errs, n.router.stop())
	}
	return errors.Join(append(errs, n.slot.release())...)
}
