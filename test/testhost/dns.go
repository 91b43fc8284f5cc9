package testhost

import (
	"errors"
	"net"
	"net/netip"
	"sync"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"
)

// DNS is a name server, over UDP and TCP, that knows only what it is told.
type DNS struct {
	close func() error

	mu    sync.Mutex
	names map[string][]netip.Addr
}

// ServeDNS starts another name server on the host, at an address such as
// "127.0.0.53:53". It knows no names, and the caller closes it.
func (h *Host) ServeDNS(address string) (*DNS, error) { return serveDNS(h.init, address) }

func serveDNS(on *holder, address string) (*DNS, error) {
	var udp net.PacketConn
	var tcp net.Listener
	if err := on.enter(unix.CLONE_NEWNET, func() (err error) {
		if udp, err = net.ListenPacket("udp", address); err != nil {
			return err
		}
		if tcp, err = net.Listen("tcp", address); err != nil {
			udp.Close()
		}
		return err
	}); err != nil {
		return nil, err
	}
	d := &DNS{names: map[string][]netip.Addr{}}
	d.close = sync.OnceValue(func() error { return errors.Join(udp.Close(), tcp.Close()) })
	for _, s := range []*dns.Server{{PacketConn: udp}, {Listener: tcp}} {
		s.Handler = dns.HandlerFunc(d.answer)
		go func() { _ = s.ActivateAndServe() }() // ends when its socket closes
	}
	return d, nil
}

// Set gives a name these addresses. With none, the name no longer exists.
func (d *DNS) Set(name string, addrs ...netip.Addr) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.names[dns.CanonicalName(name)] = addrs
}

// Close stops the server.
func (d *DNS) Close() error { return d.close() }

func (d *DNS) lookup(name string) []netip.Addr {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.names[dns.CanonicalName(name)]
}

func (d *DNS) first(name string, ipv6 bool) (netip.Addr, bool) {
	for _, addr := range d.lookup(name) {
		if addr.Is6() == ipv6 {
			return addr, true
		}
	}
	return netip.Addr{}, false
}

func (d *DNS) answer(w dns.ResponseWriter, query *dns.Msg) {
	reply := new(dns.Msg).SetReply(query)
	reply.Authoritative, reply.RecursionAvailable = true, true
	q := query.Question[0] // the server has refused any other count
	addrs := d.lookup(q.Name)
	if len(addrs) == 0 {
		reply.Rcode = dns.RcodeNameError
	}
	header := dns.RR_Header{Name: q.Name, Rrtype: q.Qtype, Class: dns.ClassINET, Ttl: 1}
	for _, addr := range addrs {
		switch {
		case q.Qtype == dns.TypeA && addr.Is4():
			reply.Answer = append(reply.Answer, &dns.A{Hdr: header, A: addr.AsSlice()})
		case q.Qtype == dns.TypeAAAA && addr.Is6():
			reply.Answer = append(reply.Answer, &dns.AAAA{Hdr: header, AAAA: addr.AsSlice()})
		}
	}
	if w.LocalAddr().Network() == "udp" {
		size := dns.MinMsgSize
		if opt := query.IsEdns0(); opt != nil {
			size = int(opt.UDPSize())
		}
		reply.Truncate(size)
	}
	_ = w.WriteMsg(reply) // the client asks again
}
