// Package hostaddr knows which addresses are the host's own: those whose packets
// the kernel delivers locally. A connection to one arrives on the loopback
// interface, which firewalls admit. Call it in the host's network namespace.
package hostaddr

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

const (
	loopbackIndex = 1
	// localFlag is RTCF_LOCAL, which an IPv4 route through the loopback interface has too.
	localFlag = 0x80000000
)

// Checker asks the kernel about one address at a time, so it is never out of
// date. It is safe for concurrent use, from any namespace.
type Checker struct {
	mu sync.Mutex
	fd int
}

// NewChecker opens a Checker.
func NewChecker() (*Checker, error) {
	fd, err := routeSocket()
	return &Checker{fd: fd}, err
}

func routeSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return -1, fmt.Errorf("ask about the host's addresses: %w", err)
	}
	return fd, nil
}

// Has reports whether a is the host's. If the kernel cannot be asked, it says yes.
// It runs for each new flow, where netlink.RouteGet would allocate 64 KiB.
func (c *Checker) Has(a netip.Addr) bool {
	route := &nl.RtMsg{RtMsg: unix.RtMsg{Family: unix.AF_INET6, Dst_len: uint8(a.BitLen())}}
	if a.Is4() {
		route.Family = unix.AF_INET
	}
	request := nl.NewNetlinkRequest(unix.RTM_GETROUTE, 0)
	request.AddData(route)
	request.AddData(nl.NewRtAttr(unix.RTA_DST, a.AsSlice()))

	c.mu.Lock()
	defer c.mu.Unlock()
	// The kernel answers within the write.
	if _, err := unix.Write(c.fd, request.Serialize()); err != nil {
		return true
	}
	reply := make([]byte, unix.SizeofNlMsghdr+unix.SizeofRtMsg)
	if n, err := unix.Read(c.fd, reply); err != nil || n < len(reply) {
		return true
	}
	body := reply[unix.SizeofNlMsghdr:]
	if binary.NativeEndian.Uint16(reply[4:]) == unix.NLMSG_ERROR {
		// Any other error means that there is no route, so a connection fails as well.
		cause := unix.Errno(-int32(binary.NativeEndian.Uint32(body)))
		return cause == unix.ENOBUFS || cause == unix.ENOMEM
	}
	found := nl.DeserializeRtMsg(body)
	return isLocal(int(found.Type)) || found.Flags&localFlag != 0
}

// Close lets go of the socket.
func (c *Checker) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	fd := c.fd
	c.fd = -1
	return unix.Close(fd)
}

func isLocal(routeType int) bool {
	return routeType == unix.RTN_LOCAL || routeType == unix.RTN_ANYCAST || routeType == unix.RTN_BROADCAST
}

// All returns the host's addresses.
func All() (*netipx.IPSet, error) {
	routes, err := netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Table: unix.RT_TABLE_UNSPEC}, netlink.RT_FILTER_TABLE)
	// What interrupts a dump is a change, which Watch reports.
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return nil, fmt.Errorf("list the host's addresses: %w", err)
	}
	var all netipx.IPSetBuilder
	for _, r := range routes {
		// Other tables are for marked packets, such as a transparent proxy's.
		if r.Dst == nil || r.Table != unix.RT_TABLE_LOCAL && r.Table != unix.RT_TABLE_MAIN {
			continue
		}
		looped := r.Family == unix.AF_INET && r.Type == unix.RTN_UNICAST && r.LinkIndex == loopbackIndex
		if p, ok := netipx.FromStdIPNet(r.Dst); ok && (isLocal(r.Type) || looped) {
			all.AddPrefix(p)
		}
	}
	return all.IPSet()
}

// Watch returns a channel that gets a value whenever All may have changed, until ctx ends.
func Watch(ctx context.Context) (<-chan struct{}, error) {
	fd, err := routeSocket()
	if err != nil {
		return nil, err
	}
	socket := os.NewFile(uintptr(fd), "routes")
	context.AfterFunc(ctx, func() { socket.Close() })
	groups := &unix.SockaddrNetlink{Groups: unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE}
	if err := unix.Bind(fd, groups); err != nil {
		return nil, fmt.Errorf("watch the host's addresses: %w", err)
	}
	changed := make(chan struct{}, 1)
	go func() {
		for ctx.Err() == nil {
			// An error says that messages were lost, which is news too.
			_, _ = socket.Read(make([]byte, 1))
			select {
			case changed <- struct{}{}:
			default:
			}
		}
	}()
	return changed, nil
}
