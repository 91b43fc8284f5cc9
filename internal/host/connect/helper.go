package connect

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/connect"
	"kelp/internal/sys/mount"
	"kelp/internal/sys/netns"
	"kelp/internal/sys/tcpdiag"
)

const (
	// followEvery is how often the helper looks at the host's listeners and files.
	followEvery = 500 * time.Millisecond
	// drainTime bounds the wait for the data that a program sent before it ended. A
	// served Service answers nobody meanwhile, so its wait is shorter.
	drainTime, servingDrainTime = 30 * time.Second, 2 * time.Second
)

// helper stays in the host's network namespace, and has one thread in the program's.
type helper struct {
	inside    *netns.Thread
	firewall  *firewall
	resolver  resolver
	localhost localhost
	setup     setup
	// warnings takes each message once.
	warnings io.Writer
	warned   map[string]bool
}

// Main is the helper's life, in a process made by Open.
func Main(warnings *os.File) error {
	closeInherited()
	file := os.NewFile(fdParent, "kelp connect")
	conn, err := net.FileConn(file)
	if file.Close(); err != nil {
		return fmt.Errorf("this command is started by kelp connect: %w", err)
	}
	parent, h := conn.(*net.UnixConn), &helper{warnings: warnings, warned: map[string]bool{}}
	socket, err := h.makeNamespace()
	if err != nil {
		_ = sendGreeting(parent, greeting{Failure: err.Error()}, fdProgram) // The parent has said why it left.
		return nil
	}
	err = errors.Join(sendGreeting(parent, greeting{PID: os.Getpid(), Thread: h.inside.ID()}, socket), unix.Close(socket))
	if err != nil || h.takeSetup(parent) != nil {
		h.removeLink()
		return nil // The parent says why.
	}
	parent.Close()
	h.follow()
	warnings.Close() // Whoever reads the program's output to its end must not wait for the rest.
	h.drain()
	return nil
}

// closeInherited closes the descriptors that the user's shell meant for the program.
func closeInherited() {
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		if flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); err == nil && fd >= fdSelf && flags&unix.FD_CLOEXEC == 0 {
			_ = unix.Close(fd)
		}
	}
}

// makeNamespace returns a routing socket of the program's network namespace, which is shielded before it has a link.
func (h *helper) makeNamespace() (socket int, err error) {
	if err := mount.Propagation("/", unix.MS_SLAVE|unix.MS_REC); err != nil {
		return 0, err
	} else if h.inside, err = netns.New(); err != nil {
		return 0, err
	}
	err = h.inside.Do(func() error {
		// As in a pod. Where /proc/sys is read-only, the program learns of it from the call that fails.
		_ = os.WriteFile("/proc/sys/net/ipv4/ip_unprivileged_port_start", []byte("0"), 0)
		_ = os.WriteFile("/proc/sys/net/ipv4/ping_group_range", fmt.Appendf(nil, "%d %[1]d", os.Getegid()), 0)
		if err := netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}); err != nil {
			return fmt.Errorf("bring the program's loopback up: %w", err)
		} else if h.firewall, err = newFirewall(); err != nil {
			return err
		}
		socket, err = unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
		return err
	})
	return socket, err
}

// takeSetup answers the parent's one call.
func (h *helper) takeSetup(parent *net.UnixConn) (failure error) {
	err := setupCall.Answer(parent, func(s setup) (string, error) {
		if failure = h.prepare(s); failure != nil {
			return failure.Error(), nil
		}
		return "", nil
	})
	return errors.Join(err, failure)
}

func (h *helper) prepare(s setup) error {
	h.setup = s
	h.resolver = resolver{server: s.Reply.DNS, namespace: s.Request.Namespace, covers: map[string]os.FileInfo{}}
	h.localhost.inside, h.localhost.own, h.localhost.mirrors = h.inside, slices.Clone(s.Publish), map[netip.AddrPort]net.Listener{}
	for _, p := range s.Reply.Ports {
		if p.Protocol == "TCP" {
			h.localhost.own = append(h.localhost.own, p.Number)
		}
	}
	err := errors.Join(h.firewall.open(s.Reply.Ports), h.inside.Do(func() error { return configureLink(s.Request.Link, s.Reply.Addrs) }))
	if err == nil {
		err = errors.Join(h.resolver.cover(), h.localhost.publish(s.Publish))
	}
	if err == nil && s.Localhost {
		err = h.localhost.mirror()
	}
	return err
}

// follow keeps up with the host until the program ends.
func (h *helper) follow() {
	for {
		if n, _ := unix.Poll([]unix.PollFd{{Fd: fdProgram, Events: unix.POLLIN}}, int(followEvery.Milliseconds())); n > 0 {
			return
		}
		_ = h.resolver.cover() // The host may be in the middle of replacing a file.
		if h.setup.Localhost {
			h.warn(h.localhost.mirror())
		}
		h.warn(h.inside.Do(h.check))
	}
}

// check finds what keeps the program from the cluster, or the cluster from the program.
func (h *helper) check() error {
	if _, err := netlink.LinkByName(ownLink); err != nil {
		return fmt.Errorf("%w; end the program and run kelp connect again", ErrLost)
	} else if len(h.setup.Reply.Ports) == 0 {
		return nil
	}
	listeners, err := tcpdiag.List(tcpdiag.Listening)
	for _, p := range h.setup.Reply.Ports {
		if listensOnLoopbackOnly(listeners, p) {
			return fmt.Errorf("the program listens at port %d on localhost only, which the cluster cannot reach; make it listen on 0.0.0.0, as in a pod", p.Number)
		}
	}
	return err
}

func listensOnLoopbackOnly(listeners []tcpdiag.Socket, p connect.Port) bool {
	there := slices.DeleteFunc(slices.Clone(listeners), func(l tcpdiag.Socket) bool { return l.Local.Port() != p.Number })
	return p.Protocol == "TCP" && len(there) > 0 && !slices.ContainsFunc(there, func(l tcpdiag.Socket) bool { return !l.Local.Addr().IsLoopback() })
}

func (h *helper) warn(err error) {
	if err != nil && !h.warned[err.Error()] {
		h.warned[err.Error()] = true
		_, _ = fmt.Fprintf(h.warnings, "kelp: %v\n", err)
	}
}

// drain lets what the program sent arrive, since the kernel sends it on after a program has ended.
func (h *helper) drain() {
	limit := drainTime
	if h.setup.Request.Serve != "" {
		limit = servingDrainTime
	}
	awaitDrained(limit, func() bool {
		var sending []tcpdiag.Socket
		_ = h.inside.Do(func() (err error) { sending, err = tcpdiag.List(tcpdiag.Closing); return err }) // With no list there is nothing to wait for.
		return len(sending) == 0
	})
	h.removeLink()
	awaitDrained(drainTime, func() bool { return h.localhost.relays.Load() == 0 })
}

func awaitDrained(limit time.Duration, drained func() bool) {
	deadline := time.Now().Add(limit)
	for delay := time.Millisecond; !drained() && time.Now().Before(deadline); delay = min(2*delay, 100*time.Millisecond) {
		time.Sleep(delay)
	}
}

// removeLink does not leave that to the namespace's end, which any child of the program can put off.
func (h *helper) removeLink() {
	// If this fails, the link is gone already.
	_ = h.inside.Do(func() error { return netlink.LinkDel(&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: ownLink}}) })
}
