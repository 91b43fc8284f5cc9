package relay

import (
	"errors"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"kelp/internal/host/net/poll"
	"kelp/internal/host/net/sock"
)

// A server that speaks first would otherwise wait 200 ms for the kernel's timer.
func TestHeldACKIsLetGoForASilentClient(t *testing.T) {
	loop, loopErr := poll.New()
	server, serverErr := TCP().Listen(netip.MustParseAddrPort("127.0.0.1:0"))
	client, clientErr := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0)
	dialled, dialErr := HoldingACK(TCP()).Dial(netip.AddrPort{}, sock.Local(server))
	if err := errors.Join(loopErr, serverErr, clientErr, dialErr); err != nil {
		t.Fatal(err)
	}
	for _, fd := range []int{server, client[0], client[1], dialled} {
		defer unix.Close(fd)
	}
	if err := loop.Add(dialled, StreamEvents, poll.Func(nil)); err != nil {
		t.Fatal(err)
	}
	NewStreams(loop, NewBulk()).Join(client[0], dialled, 0, nil, func() { t.Error("the stream ended") })
	loop.Each(func(h poll.Handler) {
		if e, ok := h.(*end); ok {
			e.Ready(unix.EPOLLOUT)
		}
	})
	if quick, err := unix.GetsockoptInt(dialled, unix.SOL_TCP, unix.TCP_QUICKACK); err != nil || quick != 1 {
		t.Errorf("TCP_QUICKACK is %d (%v)", quick, err)
	}
}
