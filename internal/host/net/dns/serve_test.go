package dns

import (
	"context"
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/sync/errgroup"

	"kelp/internal/host/net/quota"
)

func TestAForwarderAnswersUntilItEnds(t *testing.T) {
	check := func(errs ...error) {
		if t.Helper(); errors.Join(errs...) != nil {
			t.Fatal(errors.Join(errs...))
		}
	}
	udp, udpErr := net.ListenUDP("udp", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	tcp, tcpErr := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	check(udpErr, tcpErr)
	f := &Forwarder{Servers: func() Servers { return Servers{} }, Hosts: &Hosts{}, Slots: quota.New(16)}
	ctx, end := context.WithCancel(t.Context())
	defer end()
	var serving errgroup.Group
	serving.Go(func() error { return f.ServeUDP(ctx, udp) })
	serving.Go(func() error { return f.ServeTCP(ctx, tcp) })

	datagrams, udpErr := net.Dial("udp", udp.LocalAddr().String())
	stream, tcpErr := net.Dial("tcp", tcp.Addr().String())
	check(udpErr, tcpErr)
	defer datagrams.Close()
	defer stream.Close()
	q, _ := parseQuery(message(dnsmessage.Header{ID: 7}, dnsmessage.TypeA))
	_, err := datagrams.Write(q.message)
	check(err, writeFramed(stream, q.message), datagrams.SetDeadline(time.Now().Add(time.Minute)))
	byUDP := make([]byte, maxDatagram)
	n, udpErr := datagrams.Read(byUDP)
	byTCP, tcpErr := readFramed(stream)
	if check(udpErr, tcpErr); !q.answeredBy(byUDP[:n]) || !q.answeredBy(byTCP) {
		t.Errorf("the answers are %x and %x", byUDP[:n], byTCP)
	}

	end()
	check(serving.Wait(), stream.SetDeadline(time.Now().Add(idleTimeout)))
	if _, err := readFramed(stream); !errors.Is(err, io.EOF) {
		t.Errorf("an idle connection outlives the forwarder: %v", err)
	}
}
