package mesh

import (
	"errors"
	"os"
	"runtime"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"kelp/internal/host/net/poll"
)

const (
	// batchSize is how many packets move at a time. WireGuard holds 64 KiB for each.
	batchSize = 16
	// batchWeight ends a batch of large packets, which then stays in a core's cache.
	batchWeight = 32
	// spinTime is enough for a near node to answer, though its mesh is asleep.
	spinTime = 200 * time.Microsecond
)

// reader gathers a socket's packets into batches for WireGuard.
type reader struct {
	socket
	// file is an epoll set of the socket alone. Go's poller would also watch the
	// socket itself for room to write, and so wake after each packet that is sent.
	file    *os.File
	raw     syscall.RawConn
	backlog *backlog
	lookout *lookout

	// take puts a packet in place i of the batch and returns its size, or 0 if it
	// has none. dry says that the socket is empty.
	take func(i int) (size int, dry bool)
	// step is fill, bound once so that a batch allocates nothing.
	step                 func(uintptr) bool
	limit, count, weight int
	more                 bool
}

func newReader(s socket, b *backlog, l *lookout) (*reader, error) {
	set, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	err = errors.Join(unix.SetNonblock(set, true), unix.EpollCtl(set, unix.EPOLL_CTL_ADD, int(s), &unix.EpollEvent{Events: unix.EPOLLIN}))
	r := &reader{socket: s, file: os.NewFile(uintptr(set), "mesh"), backlog: b, lookout: l}
	if err != nil {
		return nil, errors.Join(err, r.file.Close())
	}
	r.step = r.fill
	l.sockets = append(l.sockets, unix.PollFd{Fd: int32(s), Events: unix.POLLIN})
	r.raw, err = r.file.SyscallConn()
	return r, err
}

// gather lets the last batch go on its way, and then takes up to limit packets.
func (r *reader) gather(limit int) (count int, err error) {
	r.backlog.await()
	r.limit, r.count, r.weight, r.more = limit, 0, 0, true
	err = r.raw.Read(r.step)
	r.backlog.add(r.weight, r.more)
	if r.weight > r.count || r.more {
		r.lookout.streaming()
	}
	return r.count, err
}

func (r *reader) fill(uintptr) bool {
	for r.count < r.limit && r.weight < batchWeight {
		size, dry := r.take(r.count)
		if size > 0 {
			r.count, r.weight = r.count+1, r.weight+weight(size)
		} else if dry {
			r.limit, r.more = 1, false // What ends a wait should not wait for company.
			if r.count > 0 || r.backlog.cores.many.Load() || !r.lookout.spin(r.socket) {
				break
			}
		}
	}
	return r.count > 0
}

// lookout watches both of the mesh's sockets for the next packet of a quick exchange.
type lookout struct {
	mu      sync.Mutex
	sockets []unix.PollFd
	spinner poll.Spinner
}

func newLookout() *lookout { return &lookout{spinner: poll.Spinner{Limit: spinTime}} }

func (l *lookout) streaming() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.spinner.Streaming()
}

// spin reports whether a packet has come to s. If one comes to the other socket, Go's
// poller finds that at once.
func (l *lookout) spin(s socket) bool {
	// Now and then Go resumes a goroutine ahead of those that it gave way to, and a
	// packet that WireGuard still holds must not wait for the spin.
	runtime.Gosched()
	l.mu.Lock()
	defer l.mu.Unlock()
	found := l.spinner.Spin(func() bool {
		var now unix.Timespec
		n, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&l.sockets[0])), uintptr(len(l.sockets)), uintptr(unsafe.Pointer(&now)), 0, 0, 0)
		return errno == 0 && n > 0
	})
	for _, p := range l.sockets {
		if found && p.Fd == int32(s) {
			return p.Revents&unix.POLLIN != 0
		}
	}
	return false
}
