package direct

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/direct"
	"kelp/internal/contract/nodefs"
	"kelp/internal/node/runtime/intercept"
	"kelp/internal/sys/unixsock"
)

const (
	// A socket can be replaced only within the program's call. So a connect waits for
	// the handshake, even if the program has asked not to, but then only briefly.
	handshakeTime, blockingHandshakeTime = 50 * time.Millisecond, time.Second
	// repeatTime is how long the outcome of a call that a signal took back is kept for its repetition.
	repeatTime = 5 * time.Second
)

// attempt is one connect. A signal can make the program repeat its call, so it outlives any one.
type attempt struct {
	// pod is a copy of the pod's socket until done, and shown its addresses.
	pod   int
	shown direct.Flow
	// offered gets the outcome of the offer that the attempt has reserved.
	offered chan int
	done    chan struct{}

	// These are guarded by Pod.mu.
	call intercept.Call
	// open is set while an offer may be reserved.
	open bool
	// host is the direct socket from done until the program has it, or else -1.
	host int
}

func (p *Pod) connect(call intercept.Call, fd int) intercept.Answer {
	id := inode(fd)
	p.mu.Lock()
	defer p.mu.Unlock()
	a := p.attempts[id]
	if a == nil {
		to, err := readAddress(call)
		if err != nil || !p.mayLeaveNode(to.Addr().Unmap()) || !isFresh(fd) || !isAlone(call.Thread, id) {
			return intercept.Answer{}
		} else if a, err = p.begin(fd, to); err != nil {
			return intercept.Outcome(err)
		}
		p.attempts[id] = a
	}
	a.call = call
	isBlocking := blocks(fd)
	return intercept.Later(func() intercept.Answer {
		<-a.done
		return p.conclude(call, id, a, isBlocking)
	})
}

// mayLeaveNode reports whether a connection to an address can end outside, or at another node's pod.
func (p *Pod) mayLeaveNode(a netip.Addr) bool {
	return p.isOutside(a) || p.isRemotePod(a) || p.family(a).Services.Contains(a)
}

// isFresh reports whether a connect would begin a handshake now.
func isFresh(fd int) bool {
	info, err := unix.GetsockoptTCPInfo(fd, unix.SOL_TCP, unix.TCP_INFO)
	deferred, _ := unix.GetsockoptInt(fd, unix.SOL_TCP, unix.TCP_FASTOPEN_CONNECT)
	return err == nil && info.State == unix.BPF_TCP_CLOSE && deferred == 0
}

// begin makes the ordinary connection, from the shim's own copy of the address. The caller holds p.mu,
// so no offer can come before the attempt is known.
func (p *Pod) begin(fd int, to netip.AddrPort) (*attempt, error) {
	own, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	var address unix.Sockaddr = &unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())}
	if to.Addr().Is4() {
		address = &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	limit, unmark := handshakeTime, mark(own, to.Addr())
	if blocks(own) && unix.SetNonblock(own, true) == nil {
		limit = blockingHandshakeTime
	}
	err = unix.Connect(own, address)
	if limit == blockingHandshakeTime {
		_ = unix.SetNonblock(own, false)
	}
	if err != nil && !errors.Is(err, unix.EINPROGRESS) {
		unmark()
		unix.Close(own)
		return nil, err
	}
	a := &attempt{pod: own, shown: direct.Flow{Local: direct.FlowOf(own).Local, Peer: to}, offered: make(chan int, 1), done: make(chan struct{}), open: true, host: -1}
	go func() {
		isOpen := direct.Await(own, unix.POLLOUT, limit) && direct.FlowOf(own).Peer.IsValid()
		unmark()
		p.finish(a, p.negotiate(a, isOpen))
	}()
	return a, nil
}

// negotiate returns the direct socket for an attempt, or -1.
func (p *Pod) negotiate(a *attempt, isOpen bool) int {
	var packets direct.Flow
	if flow := a.shown.Unmap(); isOpen {
		// A connection that is not tracked stays an ordinary one.
		packets.Local, packets.Peer, _ = p.conntrack.Translated(flow.Local, flow.Peer)
	}
	if p.isOutside(packets.Peer.Addr()) {
		select {
		case host := <-a.offered:
			return host
		case <-time.After(direct.Patience):
		}
	}
	p.mu.Lock()
	isReserved := !a.open
	a.open = false
	p.mu.Unlock()
	if isReserved {
		return <-a.offered
	} else if p.isRemotePod(packets.Peer.Addr()) {
		return p.callHost(a, packets)
	}
	return -1
}

// reserveAttempt takes an outward offer. settle is nil if no call waits for it.
func (p *Pod) reserveAttempt(offered direct.Flow) (shown direct.Flow, settle func(host int)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, a := range p.attempts {
		// Two connections can share a local port, and a Service may have changed the destination.
		if flow := a.shown.Unmap(); a.open && flow.Local == offered.Local && (flow.Peer == offered.Peer || p.leadsTo(flow, offered)) {
			if a.open = false; a.call.Waits() {
				return a.shown, func(host int) { a.offered <- host }
			}
			a.offered <- -1
		}
	}
	return shown, nil
}

func (p *Pod) leadsTo(flow, packets direct.Flow) bool {
	_, server, err := p.conntrack.Translated(flow.Local, flow.Peer)
	return err == nil && server == packets.Peer
}

// callHost asks for a connection to the host of another pod.
func (p *Pod) callHost(a *attempt, packets direct.Flow) int {
	conn, err := unixsock.Dial(context.Background(), p.sockets, nodefs.DirectSocketName)
	if err != nil {
		return -1
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(2 * direct.Patience))
	if direct.RequestFormat.Write(conn, direct.Request{Flow: packets, Shown: a.shown}) != nil {
		return -1
	}
	host, err := unixsock.ReceiveFD(conn)
	if err != nil {
		return -1
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !a.call.Waits() || unix.Send(host, []byte{direct.Commit}, unix.MSG_NOSIGNAL) != nil {
		unix.Close(host)
		return -1
	}
	return host
}

func (p *Pod) finish(a *attempt, host int) {
	id := inode(a.pod)
	if host >= 0 {
		carryOptions(a.pod, host)
		direct.CloseGently(a.pod)
	}
	unix.Close(a.pod)
	p.mu.Lock()
	defer p.mu.Unlock()
	a.host = host
	close(a.done)
	time.AfterFunc(repeatTime, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.attempts[id] == a {
			delete(p.attempts, id)
		}
		if a.host >= 0 {
			drop(a.host)
			a.host = -1
		}
	})
}

func stillHas(call intercept.Call, number int, id uint64) bool {
	fd, err := call.Take(number)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	return inode(fd) == id
}

// conclude answers a call whose attempt is done.
func (p *Pod) conclude(call intercept.Call, id uint64, a *attempt, isBlocking bool) intercept.Answer {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !call.Waits() {
		return intercept.Answer{}
	} else if a.host >= 0 {
		// Another thread may have closed the socket meanwhile, and have opened a file under its number.
		if number := int(int32(call.Args[0])); !stillHas(call, number, id) || call.Replace(number, a.host) != nil {
			return intercept.Outcome(unix.ECONNABORTED)
		}
		unix.Close(a.host)
		a.host = -1
		delete(p.attempts, id)
		return intercept.Result(0)
	}
	delete(p.attempts, id)
	if isBlocking {
		return intercept.Answer{} // The kernel waits for the handshake that has begun, and gives its result.
	}
	return intercept.Outcome(unix.EINPROGRESS).OrUndo(func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.attempts[id] = a
	})
}
