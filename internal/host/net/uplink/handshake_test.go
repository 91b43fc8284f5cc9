package uplink

import (
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/ports"
	"kelp/internal/host/net/agent"
)

func TestPublishedPortEndsItsHandshakeWithTheFirstBytes(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.publish(ports.Listener{Protocol: ports.TCP, Port: 8080, Targets: []netip.AddrPort{at(pod4, 80)}})
	// The server speaks first, and says how many segments without data it has had.
	r.serve(r.node, 80, func(conn *net.TCPConn) {
		raw, _ := conn.SyscallConn()
		_ = raw.Control(func(fd uintptr) {
			if info, err := unix.GetsockoptTCPInfo(int(fd), unix.SOL_TCP, unix.TCP_INFO); err == nil {
				_, _ = conn.Write([]byte{byte(info.Segs_in - info.Data_segs_in)})
			}
		})
		_, _ = io.Copy(io.Discard, conn)
	})
	bare := func(request string) byte {
		r.signal(agent.Entry, syscall.SIGSTOP)
		conn := must(r.dial(r.user, "tcp", anyone, at(loopback4, 8080)))(t)
		must(io.WriteString(conn, request))(t)
		r.signal(agent.Entry, syscall.SIGCONT)
		count := make([]byte, 1)
		must(conn.Read(count))(t)
		return count[0]
	}
	if silent, eager := bare(""), bare("hello"); silent != 2 || eager != 1 {
		t.Errorf("the pod had %d segments without data from a silent client, and %d from one that had written; want 2 and 1", silent, eager)
	}
}
