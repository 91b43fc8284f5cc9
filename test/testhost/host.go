package testhost

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

const hostNamespaces = unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC

// hostInit is a host's PID 1. With SIGCHLD ignored the kernel reaps orphans
// for it, and when it ends the kernel kills every process of the host.
const hostInit = `
mount --no-mtab --make-rprivate /
mount --no-mtab -t proc -o nosuid,nodev,noexec proc /proc
mount --no-mtab -t tmpfs -o nosuid,nodev,mode=755 run /run
mount --no-mtab -t tmpfs -o nosuid,nodev shm /dev/shm
mkdir -m 755 /run/.etc /run/.etc-work
mount --no-mtab -t overlay -o lowerdir=/etc,upperdir=/run/.etc,workdir=/run/.etc-work etc /etc
mkdir -m 1777 "$1/tmp"
mount --no-mtab --bind "$1/tmp" /tmp
echo
exec env --ignore-signal=CHLD cat`

// Host is one machine on a Network. Its link is eth0.
type Host struct {
	// Name is the hostname. Other hosts know this one as Name + ".test".
	Name       string
	IPv4, IPv6 netip.Addr
	Network    *Network

	dir  string
	init *holder

	mu      sync.Mutex
	running map[*Cmd]bool
	faults  faults
}

// AddHost starts a host that has no users but root.
func (n *Network) AddHost(name string) (*Host, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	number := firstHost + len(n.hosts)
	if number > lastHost {
		return nil, fmt.Errorf("add host %s: the network is full", name)
	}
	h := &Host{
		Name: name, IPv4: nth(Prefix4, number), IPv6: nth(Prefix6, number), Network: n,
		dir: filepath.Join(n.Dir(), name), running: map[*Cmd]bool{},
	}
	err := makeDir(h.dir, 0o755)
	if err == nil {
		h.init, err = startHolder(hostNamespaces, n.slot.lock, hostInit, h.dir)
	}
	if err != nil {
		return nil, fmt.Errorf("add host %s: %w", name, err)
	}
	n.hosts = append(n.hosts, h)
	if err := errors.Join(h.plugIn(number), h.personalize()); err != nil {
		return nil, fmt.Errorf("add host %s: %w", name, err)
	}
	n.DNS.Set(h.DNSName(), h.IPv4, h.IPv6)
	return h, nil
}

func (h *Host) plugIn(number int) error {
	n := h.Network
	// A new namespace copies some settings from the machine. These are a stock
	// kernel's, but that addresses are usable at once.
	if err := h.Sysctl("net/ipv4/ip_forward=0", "net/ipv6/conf/default/accept_dad=0"); err != nil {
		return err
	}
	if err := n.router.ip(
		fmt.Sprintf("link add port%d mtu %d master lan up type veth peer name eth0 mtu %[2]d netns %d", number, n.mtu, h.init.pid),
	); err != nil {
		return err
	}
	return h.init.ip(
		"link set lo up",
		"link set eth0 up",
		fmt.Sprintf("address add %s/%d dev eth0", h.IPv4, Prefix4.Bits()),
		fmt.Sprintf("address add %s/%d dev eth0 nodad", h.IPv6, Prefix6.Bits()),
		fmt.Sprintf("route add default via %s", Router4),
		fmt.Sprintf("route add default via %s", Router6),
	)
}

func (h *Host) personalize() error {
	errs := []error{h.init.enter(unix.CLONE_NEWUTS, func() error { return unix.Sethostname([]byte(h.Name)) })}
	for name, content := range map[string]string{
		"passwd":        "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin\n",
		"group":         "root:x:0:\ntty:x:5:\nnogroup:x:65534:\n",
		"subuid":        "",
		"subgid":        "",
		"nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
		"hostname":      h.Name + "\n",
		"hosts":         "127.0.0.1 localhost\n::1 localhost\n127.0.1.1 " + h.Name + "\n",
		"resolv.conf":   "nameserver " + Router4.String() + "\n",
	} {
		errs = append(errs, h.WriteFile("/etc/"+name, content, 0o644))
	}
	return errors.Join(errs...)
}

// DNSName is the name by which hosts of the network find this one.
func (h *Host) DNSName() string { return h.Name + ".test" }

// InitPID is the machine's PID for the host's first process, for nsenter.
func (h *Host) InitPID() int { return h.init.pid }

// Sysctl applies network settings, such as net/ipv4/ping_group_range=0 1000.
func (h *Host) Sysctl(settings ...string) error { return h.init.sysctl(settings...) }

// ReadFile reads a file as the host's root would.
func (h *Host) ReadFile(path string) (string, error) {
	var data []byte
	err := h.init.enter(unix.CLONE_NEWNS, func() (err error) {
		data, err = os.ReadFile(path)
		return err
	})
	return string(data), err
}

// WriteFile replaces a file in the host's /etc, /run or /tmp, and makes the
// folders above it.
func (h *Host) WriteFile(path, content string, mode fs.FileMode) error {
	path = filepath.Clean(path)
	if !strings.HasPrefix(path, "/etc/") && !strings.HasPrefix(path, "/run/") && !strings.HasPrefix(path, "/tmp/") {
		return fmt.Errorf("%s is the machine's file, not host %s's", path, h.Name)
	}
	return h.init.enter(unix.CLONE_NEWNS, func() error {
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			return err
		}
		return replaceFile(path, strings.NewReader(content), mode)
	})
}

func (h *Host) appendLine(path, line string) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	old, err := h.ReadFile(path)
	if err != nil {
		return err
	}
	return h.WriteFile(path, old+line+"\n", 0o644)
}

// Close kills every process on the host. Homes last as long as the network.
func (h *Host) Close() error {
	stopped := make(chan error, 1)
	go func() { stopped <- h.init.stop() }()
	// PID 1 cannot end until we have reaped the processes that we started.
	for _, c := range h.commands() {
		_ = c.Wait() // it was killed
	}
	return <-stopped
}
