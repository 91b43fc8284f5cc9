// Package dns answers a node's DNS queries as the host would at that moment: from
// its hosts file, or else from its servers. It asks them from the host's namespace,
// so a stub on loopback works, and it passes messages on unchanged.
package dns

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"kelp/internal/host/net/quota"
)

const (
	// Descriptors is the most that one query holds.
	Descriptors = maxServers + 1

	// nextAfter is when the next server is asked too, and resendAfter when a datagram counts as lost.
	nextAfter    = time.Second
	resendAfter  = 2 * time.Second
	queryTimeout = 5 * time.Second
	idleTimeout  = 10 * time.Second
	maxDatagram  = 8 << 10
)

// Forwarder answers queries.
type Forwarder struct {
	// Servers is asked for each query.
	Servers func() Servers
	Hosts   *Hosts
	// Slots bounds the queries and connections in progress.
	Slots *quota.Pool
}

// ServeUDP answers on conn until ctx ends.
func (f *Forwarder) ServeUDP(ctx context.Context, conn *net.UDPConn) error {
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	buffer := make([]byte, maxDatagram)
	for {
		n, client, err := conn.ReadFromUDPAddrPort(buffer)
		if err != nil {
			return unlessEnded(ctx, err)
		}
		q, ok := parseQuery(slices.Clone(buffer[:n]))
		if !ok {
			continue
		}
		// An answer that cannot be sent is lost like any datagram.
		if !f.Slots.Take(client.Addr()) {
			_, _ = conn.WriteToUDPAddrPort(q.empty(dnsmessage.RCodeServerFailure, false), client)
			continue
		}
		go func() {
			defer f.Slots.Return(client.Addr())
			_, _ = conn.WriteToUDPAddrPort(q.fitDatagram(f.resolve(ctx, "udp", q)), client)
		}()
	}
}

// ServeTCP answers on listener until ctx ends.
func (f *Forwarder) ServeTCP(ctx context.Context, listener *net.TCPListener) error {
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	for {
		conn, err := listener.AcceptTCP()
		if err != nil {
			return unlessEnded(ctx, err)
		}
		client := conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap()
		if !f.Slots.Take(client) {
			conn.Close()
			continue
		}
		go func() {
			defer f.Slots.Return(client)
			defer conn.Close()
			defer context.AfterFunc(ctx, func() { conn.Close() })()
			for f.answerOne(ctx, conn) == nil {
			}
		}()
	}
}

func unlessEnded(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return nil
	}
	return err
}

func (f *Forwarder) answerOne(ctx context.Context, conn net.Conn) error {
	if err := conn.SetDeadline(time.Now().Add(idleTimeout + queryTimeout)); err != nil {
		return err
	}
	message, err := readFramed(conn)
	if err != nil {
		return err
	}
	q, ok := parseQuery(message)
	if !ok {
		return errors.New("not a DNS query")
	}
	return writeFramed(conn, f.resolve(ctx, "tcp", q))
}

// resolve tries the hosts file, and then asks the servers in order, moving on
// when one fails or is slow. If none gives a real answer, the answer is a failure.
func (f *Forwarder) resolve(ctx context.Context, network string, q query) []byte {
	if addresses, ok := f.Hosts.lookUp(q.question.Name.String()); ok && q.wantsAddresses() {
		return q.answer(addresses)
	}
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	host := f.Servers()
	servers := host.Addresses
	if host.TCPOnly {
		network = "tcp"
	}
	answers := make(chan []byte, len(servers))
	failure := q.empty(dnsmessage.RCodeServerFailure, false)
	for waiting := 0; waiting > 0 || len(servers) > 0; {
		var slow <-chan time.Time
		if len(servers) > 0 {
			go func(server netip.AddrPort) { answers <- exchange(ctx, network, server, q) }(servers[0])
			servers, slow = servers[1:], time.After(nextAfter)
			waiting++
		}
		select {
		case <-slow:
		case answer := <-answers:
			waiting--
			if answer != nil && !declines(answer) {
				return answer
			} else if answer != nil {
				failure = answer
			}
		}
	}
	return failure
}

// exchange returns nil if the server gave no answer.
func exchange(ctx context.Context, network string, server netip.AddrPort, q query) []byte {
	var dialer net.Dialer
	conn, err := dialer.DialContext(ctx, network, server.String())
	if err != nil {
		return nil
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()

	if network == "tcp" {
		if writeFramed(conn, q.message) != nil {
			return nil
		}
		if answer, err := readFramed(conn); err == nil && q.answeredBy(answer) {
			return answer
		}
		return nil
	}
	send := func() bool {
		_, err := conn.Write(q.message)
		return err == nil && conn.SetReadDeadline(time.Now().Add(resendAfter)) == nil
	}
	if !send() {
		return nil
	}
	for buffer := make([]byte, maxDatagram); ; {
		switch n, err := conn.Read(buffer); {
		case errors.Is(err, os.ErrDeadlineExceeded) && send():
		case err != nil:
			return nil
		case !q.answeredBy(buffer[:n]):
		case n == len(buffer):
			return q.empty(dnsmessage.RCodeSuccess, true)
		default:
			return buffer[:n]
		}
	}
}

func readFramed(r io.Reader) ([]byte, error) {
	var size uint16
	if err := binary.Read(r, binary.BigEndian, &size); err != nil {
		return nil, err
	}
	message := make([]byte, size)
	_, err := io.ReadFull(r, message)
	return message, err
}

func writeFramed(w io.Writer, message []byte) error {
	_, err := w.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(message))), message...))
	return err
}
