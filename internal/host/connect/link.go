package connect

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/connect"
	"kelp/internal/host/net/transit"
	"kelp/internal/sys/pointtopoint"
)

// ownLink is the program's end of the veth pair.
const ownLink = "eth0"

// addLink makes the veth pair, through a routing socket of the program's network namespace. Only
// a process outside both user namespaces has rights in both, and such a process can enter
// neither network namespace. So the request is put together here: package netlink would
// open a socket of its own.
func addLink(socket *os.File, name string, nodePID int) error {
	describe := func(name string, mac []byte) []*nl.RtAttr {
		return []*nl.RtAttr{
			nl.NewRtAttr(unix.IFLA_IFNAME, nl.ZeroTerminated(name)), nl.NewRtAttr(unix.IFLA_ADDRESS, mac),
			nl.NewRtAttr(unix.IFLA_MTU, nl.Uint32Attr(transit.MaxMTU)),
			nl.NewRtAttr(unix.IFLA_NUM_TX_QUEUES, nl.Uint32Attr(1)), nl.NewRtAttr(unix.IFLA_NUM_RX_QUEUES, nl.Uint32Attr(1)),
		}
	}
	programMAC, nodeMAC := connect.MACs(name)
	info := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	info.AddRtAttr(nl.IFLA_INFO_KIND, nl.NonZeroTerminated("veth"))
	peer := info.AddRtAttr(nl.IFLA_INFO_DATA, nil).AddRtAttr(nl.VETH_INFO_PEER, nil)
	nl.NewIfInfomsgChild(peer, unix.AF_UNSPEC)
	for _, attr := range append(describe(name, nodeMAC), nl.NewRtAttr(unix.IFLA_NET_NS_PID, nl.Uint32Attr(uint32(nodePID)))) {
		peer.AddChild(attr)
	}
	request, own := nl.NewNetlinkRequest(unix.RTM_NEWLINK, unix.NLM_F_CREATE|unix.NLM_F_EXCL|unix.NLM_F_ACK), nl.NewIfInfomsg(unix.AF_UNSPEC)
	own.Flags, own.Change = unix.IFF_UP, unix.IFF_UP
	request.AddData(own)
	for _, attr := range append(describe(ownLink, programMAC), info) {
		request.AddData(attr)
	}
	if err := ask(socket, request.Serialize()); errors.Is(err, unix.EPERM) || errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("connect to the node's network: %w; run this outside any container or sandbox that the cluster is not in", err)
	} else if err != nil {
		return fmt.Errorf("connect to the node's network: %w", err)
	}
	return nil
}

func ask(socket *os.File, request []byte) error {
	// With an address, the kernel goes by the rights of the sender, and not also of the socket's maker.
	if err := unix.Sendto(int(socket.Fd()), request, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return err
	}
	answer := make([]byte, unix.SizeofNlMsghdr+unix.SizeofNlMsgerr)
	if _, err := socket.Read(answer); err != nil {
		return err
	} else if code := int32(binary.NativeEndian.Uint32(answer[unix.SizeofNlMsghdr:])); code != 0 {
		return syscall.Errno(-code)
	}
	return nil
}

// configureLink runs in the program's network namespace.
func configureLink(name string, addrs []connect.Addr) error {
	h, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer h.Close()
	link, err := h.LinkByName(ownLink)
	if err != nil {
		return fmt.Errorf("find the program's link: %w", err)
	}
	_, nodeMAC := connect.MACs(name)
	for _, a := range addrs {
		if err := pointtopoint.Configure(h, link, a.Own, a.Gateway, nodeMAC); err != nil {
			return fmt.Errorf("give the program %s: %w", a.Own, err)
		} else if err := h.RouteAdd(&netlink.Route{LinkIndex: link.Attrs().Index, Gw: a.Gateway.AsSlice()}); err != nil {
			return fmt.Errorf("give the program a default route: %w", err)
		}
	}
	return nil
}

// ErrLost is the cause with which WhileConnected's context ends.
var ErrLost = errors.New("the cluster's network is gone, as after kelp down")

// WhileConnected returns a context that ends with the link. Call it in the program's network namespace.
func WhileConnected(ctx context.Context) (context.Context, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	// Nothing else there can be removed.
	err := pointtopoint.OnRemoval(ctx, func() { cancel(ErrLost) })
	if err != nil {
		cancel(err)
	}
	return ctx, err
}
