//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"
	"time"
)

// netSilence is the least time for which a test listens for what must not arrive.
const netSilence = 500 * time.Millisecond

var (
	errNoHandshake = errors.New("no answer to the connect")
	errNoReply     = errors.New("no reply")
)

// A denial is exactly what a client that is kept out sees, for each transport.
type denial map[string]error

var (
	dropped = denial{"tcp": errNoHandshake, "udp": errNoReply}
	// droppedTCP is for a server that does not speak first, and whose language the test does not know.
	droppedTCP = denial{"tcp": errNoHandshake}
	// A published port accepts before it tries the pod.
	droppedBehindPort = denial{"tcp": errNoReply, "udp": errNoReply}
	resetAtPort       = denial{"tcp": syscall.ECONNRESET, "udp": errNoReply}
	closedPort        = denial{"tcp": syscall.ECONNREFUSED, "udp": syscall.ECONNREFUSED}
)

// A netProbe is a client's try at a server.
type netProbe struct {
	from netPlace
	to   netip.Addr
	port int
}

// netDenied is an error unless from meets the denial at each address, while
// allowed gets through to the same.
func netDenied(want denial, from, allowed netPlace, port int, addrs ...netip.Addr) error {
	results := make(chan error)
	for _, to := range addrs {
		go func() { results <- want.check(netProbe{from, to, port}, netProbe{allowed, to, port}) }()
	}
	var errs []error
	for range addrs {
		errs = append(errs, <-results)
	}
	return errors.Join(errs...)
}

// check is an error unless probe meets the denial while control gets through.
func (d denial) check(probe, control netProbe) error {
	results := make(chan error)
	for network, want := range d {
		go func() {
			err := checkDenial(network, want, probe, control, d["udp"] != nil)
			if err != nil {
				err = fmt.Errorf("%s to %s port %d: %w", network, probe.to, probe.port, err)
			}
			results <- err
		}()
	}
	var errs []error
	for range d {
		errs = append(errs, <-results)
	}
	return errors.Join(errs...)
}

// checkDenial takes silence for a denial only once the control, which starts
// later, has had its answer, and as long again has passed. So a slow machine
// cannot pass for one.
func checkDenial(network string, want error, probe, control netProbe, talk bool) error {
	ctx, stop := context.WithTimeout(context.Background(), patience)
	defer stop()
	probing, giveUp := context.WithCancel(ctx)
	defer giveUp()
	started, outcome := make(chan struct{}), make(chan error, 1)
	go func() { outcome <- probe.try(probing, network, talk, func() { close(started) }) }()
	<-started
	began := time.Now()
	if err := control.try(ctx, network, talk, func() {}); err != nil {
		return fmt.Errorf("the control, to %s port %d, did not get through: %w", control.to, control.port, err)
	}
	if want == errNoHandshake || want == errNoReply {
		silence := max(netSilence, time.Since(began))
		defer time.AfterFunc(silence, giveUp).Stop()
	}
	switch err := <-outcome; {
	case err == nil:
		return fmt.Errorf("it got through; want %v", want)
	case !errors.Is(err, want):
		return fmt.Errorf("got %v; want %v", err, want)
	}
	return nil
}

// try connects and, with talk, waits for a reply from a whoami or an echo port. If
// ctx ends first, it says how far it got. It calls started once, just before it sends.
func (p netProbe) try(ctx context.Context, network string, talk bool, started func()) error {
	var called atomic.Bool
	start := func() {
		if !called.Swap(true) {
			started()
		}
	}
	defer start()
	var c net.Conn
	err := p.from.Do(func() (err error) {
		start()
		c, err = new(net.Dialer).DialContext(ctx, network, netip.AddrPortFrom(p.to, uint16(p.port)).String())
		return err
	})
	if err != nil && ctx.Err() != nil {
		return errNoHandshake
	} else if err != nil {
		return err
	}
	defer c.Close()
	defer context.AfterFunc(ctx, func() { c.Close() })()
	if !talk {
		return nil
	}
	udp, isUDP := c.(*net.UDPConn)
	if isUDP {
		err = netHearErrors(udp, p.to)
	}
	if err == nil && (isUDP || p.port == netEchoPort) {
		_, err = io.WriteString(c, "?")
	}
	if err == nil {
		_, err = c.Read(make([]byte, 256))
	}
	if err != nil && ctx.Err() != nil {
		return errNoReply
	}
	return err
}

// connectFrom is a script with which a pod that has busybox connects to port 8080.
// It prints "timed out" if, and only if, that gets no answer.
func connectFrom(command, address string) string {
	return fmt.Sprintf("%s nc -w 5 %s 8080 </dev/null 2>&1 || true", command, address)
}
