package direct

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/direct"
	"kelp/internal/node/runtime/intercept"
)

// lookEvery is how often a blocking accept looks whether its call still waits.
const lookEvery = time.Second

// accepted is a connection that is ready for the program.
type accepted struct {
	fd   int
	peer netip.AddrPort
}

func (p *Pod) accept(call intercept.Call, listener int) intercept.Answer {
	flags := 0
	if call.Number == unix.SYS_ACCEPT4 {
		flags = int(int32(call.Args[3]))
	}
	if flags&^(unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC) != 0 {
		return intercept.Outcome(unix.EINVAL)
	}
	id := inode(listener)
	next, err := p.next(listener, id)
	if errors.Is(err, unix.EAGAIN) && blocks(listener) {
		watch, limit, err := watchListener(listener)
		if err != nil {
			return intercept.Outcome(err)
		}
		return intercept.Later(func() intercept.Answer {
			defer unix.Close(watch)
			next, err := p.awaitNext(call, watch, id, limit)
			if err != nil {
				return intercept.Outcome(err)
			}
			return p.deliver(call, id, next(), flags)
		})
	} else if err != nil {
		return intercept.Outcome(err)
	}
	return intercept.Later(func() intercept.Answer { return p.deliver(call, id, next(), flags) })
}

// next takes a connection from a listener without waiting. The function that it returns may wait for the direct socket.
func (p *Pod) next(listener int, id uint64) (func() accepted, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if kept := p.undelivered[id]; len(kept) > 0 {
		if p.undelivered[id] = kept[1:]; len(kept) == 1 {
			delete(p.undelivered, id)
		}
		return func() accepted { return kept[0] }, nil
	}
	// Only the shim accepts, so under the lock the connection is still there.
	if !direct.Await(listener, unix.POLLIN, 0) {
		return nil, unix.EAGAIN
	}
	fd, from, err := unix.Accept4(listener, unix.SOCK_CLOEXEC)
	if err != nil {
		return nil, err
	}
	return func() accepted {
		c := accepted{fd, direct.AddrPort(from)}
		if host := p.claim(fd, direct.Flow{Local: direct.FlowOf(fd).Local, Peer: c.peer}.Unmap()); host >= 0 {
			carryOptions(fd, host)
			unix.Close(fd)
			c.fd = host
		}
		return c
	}, nil
}

// watchListener returns an epoll set with the listener, and the time limit of its accepts, if it has one.
// A copy of the listener would keep its port open after the program has ended.
func watchListener(listener int) (watch int, limit time.Duration, err error) {
	timeout, err := unix.GetsockoptTimeval(listener, unix.SOL_SOCKET, unix.SO_RCVTIMEO)
	if err != nil {
		return 0, 0, err
	} else if watch, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return 0, 0, err
	} else if err := unix.EpollCtl(watch, unix.EPOLL_CTL_ADD, listener, &unix.EpollEvent{Events: unix.EPOLLIN}); err != nil {
		unix.Close(watch)
		return 0, 0, err
	}
	return watch, time.Duration(timeout.Nano()), nil
}

// awaitNext is next for a blocking listener.
func (p *Pod) awaitNext(call intercept.Call, watch int, id uint64, limit time.Duration) (func() accepted, error) {
	for began := time.Now(); ; {
		pause := lookEvery
		if left := limit - time.Since(began); limit > 0 && left <= 0 {
			return nil, unix.EAGAIN
		} else if limit > 0 {
			pause = min(pause, left)
		}
		direct.Await(watch, unix.POLLIN, pause)
		listener, err := call.Take(int(int32(call.Args[0])))
		if err != nil {
			return nil, err
		}
		var next func() accepted
		if err = unix.EBADF; inode(listener) == id {
			next, err = p.next(listener, id)
		}
		if unix.Close(listener); !errors.Is(err, unix.EAGAIN) {
			return next, err
		}
	}
}

// deliver gives a connection to the program, or keeps it for the next accept if a signal has taken the call back.
func (p *Pod) deliver(call intercept.Call, listener uint64, c accepted, flags int) intercept.Answer {
	err := unix.SetNonblock(c.fd, flags&unix.SOCK_NONBLOCK != 0)
	if err == nil && call.Args[1] != 0 {
		err = writeAddress(call, c.peer)
	}
	if err == nil {
		err = call.Return(c.fd, flags&unix.SOCK_CLOEXEC != 0)
	}
	if err == nil {
		unix.Close(c.fd)
	} else {
		p.keep(listener, c)
	}
	return intercept.Outcome(err)
}

// keep holds a connection for repeatTime.
func (p *Pod) keep(listener uint64, c accepted) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.undelivered[listener] = append(p.undelivered[listener], c)
	id := inode(c.fd)
	time.AfterFunc(repeatTime, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		kept := p.undelivered[listener]
		if i := slices.IndexFunc(kept, func(k accepted) bool { return inode(k.fd) == id }); i >= 0 {
			drop(kept[i].fd)
			if p.undelivered[listener] = slices.Delete(kept, i, i+1); len(kept) == 1 {
				delete(p.undelivered, listener)
			}
		}
	})
}
