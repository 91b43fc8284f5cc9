package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"strconv"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A worker is both ends of every load. It serves one port, TCP and UDP, and
// uses blocking system calls, so that it adds as little as it can to a figure.

const workerWord = "worker"

// The first byte of a connection says what it is for.
const (
	forJob    = 'j' // A job follows, and its outcome comes back.
	forSink   = 's'
	forSource = 'o'
	forBBR    = 'b' // This is forSource, with BBR in place of Reno.
	forEcho   = 'e'
	forOnce   = '1' // One byte comes back, and the server closes.
	forHold   = 'h' // One byte comes back, and the server keeps the connection.
	forCount  = 'n' // The count of what was received comes back.
)

const (
	chunkSize    = 128 << 10
	datagramSize = 64
	burst        = 64
	// pause is how long a call may block before the job looks at the clock.
	pause = 50 * time.Millisecond
)

// congestion is the one algorithm that every kernel allows every user. A default
// of BBR would measure its pacing instead of the networks.
const congestion = "reno"

// job is a load that one worker puts on another.
type job struct {
	Load   string
	Target netip.AddrPort
	Length time.Duration
	Count  int
}

// outcome is how many bytes, datagrams or exchanges a job moved, and how fast.
type outcome struct {
	Count   int64
	Elapsed time.Duration
	Error   string
}

// received counts the bytes of sinks, and datagrams.
var received atomic.Int64

func work(portText string) error {
	// With processors to spare, the scheduler leaves blocked threads alone.
	runtime.GOMAXPROCS(16)
	port, err := strconv.Atoi(portText)
	if err != nil {
		return err
	}
	tcp, err1 := socket(unix.SOCK_STREAM)
	udp, err2 := socket(unix.SOCK_DGRAM)
	address := &unix.SockaddrInet4{Port: port}
	if err := errors.Join(err1, err2, unix.Bind(tcp, address), unix.Listen(tcp, 4096), unix.Bind(udp, address)); err != nil {
		return err
	}
	go serveDatagrams(udp)
	for purpose := make([]byte, 1); ; {
		fd, _, err := unix.Accept(tcp)
		if err == unix.EINTR || err == unix.ECONNABORTED {
			continue
		} else if err != nil {
			return err
		}
		switch n, _ := read(fd, purpose); {
		case n != 1:
			unix.Close(fd)
		case purpose[0] == forOnce:
			_ = write(fd, purpose)
			unix.Close(fd)
		case purpose[0] == forHold:
			_ = write(fd, purpose)
		default:
			go serve(fd, purpose[0])
		}
	}
}

// serve leaves it to the client to notice a failure.
func serve(fd int, purpose byte) {
	conn := os.NewFile(uintptr(fd), "client")
	defer conn.Close()
	buffer := make([]byte, chunkSize)
	switch purpose {
	case forJob:
		var j job
		if json.NewDecoder(conn).Decode(&j) == nil {
			_ = json.NewEncoder(conn).Encode(j.do())
		}
	case forSink:
		for n, _ := read(fd, buffer); n > 0; n, _ = read(fd, buffer) {
			received.Add(int64(n))
		}
	case forSource, forBBR:
		if purpose == forBBR && unix.SetsockoptString(fd, unix.SOL_TCP, unix.TCP_CONGESTION, "bbr") != nil {
			return
		}
		for write(fd, buffer) == nil {
		}
	case forEcho:
		for n, _ := read(fd, buffer); n > 0 && write(fd, buffer[:n]) == nil; n, _ = read(fd, buffer) {
		}
	case forCount:
		_, _ = fmt.Fprintln(conn, received.Load())
	}
}

// serveDatagrams counts datagrams. A short one asks for a flood in return, and
// says for how long.
func serveDatagrams(fd int) {
	for b := newBurst(); ; {
		n := b.receive(fd)
		received.Add(int64(n))
		for i := range n {
			if size := b.messages[i].size; size != datagramSize {
				length, _ := time.ParseDuration(string(b.data[i][:size]))
				flood(fd, &b.names[i], length)
			}
		}
	}
}

func (j job) do() (o outcome) {
	loads := map[string]func() (int64, error){
		"send": j.send, "receive": j.receiveFrom(forSource), "receive-bbr": j.receiveFrom(forBBR), "exchange": j.exchange, "connect": j.connect,
		"udp-send": j.sendUDP, "udp-receive": j.receiveUDP, "hold": j.hold,
	}
	start := time.Now()
	count, err := loads[j.Load]()
	if o = (outcome{Count: count, Elapsed: time.Since(start)}); err != nil {
		o.Error = err.Error()
	}
	if j.Load == "udp-send" || j.Load == "udp-receive" {
		o.Elapsed = j.Length
	}
	return o
}

// repeat calls step for the length of the job, and sums what it returns.
func (j job) repeat(step func() (int, error)) (total int64, err error) {
	for start := time.Now(); time.Since(start) < j.Length; {
		n, err := step()
		if err != nil {
			return 0, err
		}
		total += int64(n)
	}
	return total, nil
}

// send counts what the other end says it received.
func (j job) send() (int64, error) {
	before, err := readCount(j.open(forCount))
	if err != nil {
		return 0, err
	}
	return j.stream(forSink, func(fd int, buffer []byte) (int64, error) {
		if _, err := j.repeat(func() (int, error) { return unlessStalled(unix.Write(fd, buffer)) }); err != nil {
			return 0, err
		}
		after, err := readCount(j.open(forCount))
		return after - before, err
	})
}

func (j job) receiveFrom(purpose byte) func() (int64, error) {
	return func() (int64, error) {
		return j.stream(purpose, func(fd int, buffer []byte) (int64, error) {
			return j.repeat(func() (int, error) { return unlessStalled(read(fd, buffer)) })
		})
	}
}

// stream gives use a connection on which a stall cannot outlast the job, and
// then resets it, so that nothing of it runs into the next job.
func (j job) stream(purpose byte, use func(fd int, buffer []byte) (int64, error)) (int64, error) {
	fd, err := j.open(purpose)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	if err := errors.Join(setTimeout(fd, pause), unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})); err != nil {
		return 0, err
	}
	return use(fd, make([]byte, chunkSize))
}

func unlessStalled(n int, err error) (int, error) {
	if err == unix.EAGAIN || err == unix.EINTR {
		return 0, nil
	}
	return n, err
}

func (j job) exchange() (int64, error) {
	fd, err := j.open(forEcho)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	one := make([]byte, 1)
	return j.repeat(func() (int, error) {
		if err := write(fd, one); err != nil {
			return 0, err
		}
		return read(fd, one)
	})
}

func (j job) connect() (int64, error) {
	one := make([]byte, 1)
	return j.repeat(func() (int, error) {
		fd, err := j.open(forOnce)
		if err != nil {
			return 0, err
		}
		defer unix.Close(fd)
		return read(fd, one)
	})
}

// hold opens connections, and keeps them, until it has Count or one is refused.
func (j job) hold() (held int64, _ error) {
	for one := make([]byte, 1); held < int64(j.Count); held++ {
		fd, err := j.open(forHold)
		if errors.Is(err, unix.ECONNREFUSED) {
			break
		} else if err == nil {
			_, err = read(fd, one)
		}
		if err != nil {
			return held, err
		}
	}
	return held, nil
}

// sendUDP counts what the other end says it received.
func (j job) sendUDP() (int64, error) {
	before, err1 := readCount(j.open(forCount))
	fd, err2 := j.dial(unix.SOCK_DGRAM)
	if err := errors.Join(err1, err2); err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	flood(fd, nil, j.Length)
	after, err := readCount(j.open(forCount))
	return after - before, err
}

func (j job) receiveUDP() (int64, error) {
	fd, err := j.dial(unix.SOCK_DGRAM)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	if err := write(fd, []byte(j.Length.String())); err != nil {
		return 0, err
	}
	b := newBurst()
	return j.repeat(func() (int, error) { return b.receive(fd), nil })
}

func readCount(fd int, err error) (count int64, _ error) {
	if err != nil {
		return 0, err
	}
	conn := os.NewFile(uintptr(fd), "server")
	defer conn.Close()
	_, err = fmt.Fscanln(bufio.NewReader(conn), &count)
	return count, err
}

func (j job) open(purpose byte) (int, error) {
	fd, err := j.dial(unix.SOCK_STREAM)
	if err == nil {
		err = write(fd, []byte{purpose})
	}
	return fd, err
}

func (j job) dial(kind int) (int, error) {
	fd, err := socket(kind)
	if err != nil {
		return -1, err
	}
	limit := 5 * time.Second
	if kind == unix.SOCK_DGRAM {
		limit = pause
	}
	err = setTimeout(fd, limit)
	for address := (&unix.SockaddrInet4{Addr: j.Target.Addr().As4(), Port: int(j.Target.Port())}); err == nil; err = nil {
		if err = unix.Connect(fd, address); err == nil || err == unix.EISCONN {
			return fd, nil
		} else if err != unix.EINTR {
			break
		}
	}
	unix.Close(fd)
	return -1, fmt.Errorf("connect to %s: %w", j.Target, err)
}

func setTimeout(fd int, d time.Duration) error {
	limit := unix.NsecToTimeval(int64(d))
	return errors.Join(unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &limit), unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_SNDTIMEO, &limit))
}

func socket(kind int) (int, error) {
	fd, err := unix.Socket(unix.AF_INET, kind, 0)
	if err != nil {
		return -1, err
	}
	if kind == unix.SOCK_DGRAM {
		return fd, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 1<<20)
	}
	return fd, errors.Join(unix.SetsockoptInt(fd, unix.SOL_TCP, unix.TCP_NODELAY, 1), unix.SetsockoptString(fd, unix.SOL_TCP, unix.TCP_CONGESTION, congestion))
}

func read(fd int, b []byte) (int, error) {
	for {
		switch n, err := unix.Read(fd, b); {
		case err == unix.EINTR:
		case n == 0:
			return 0, errors.New("the other end closed early")
		default:
			return n, err
		}
	}
}

func write(fd int, b []byte) error {
	for len(b) > 0 {
		n, err := unix.Write(fd, b)
		if err != nil && err != unix.EINTR {
			return err
		}
		b = b[max(n, 0):]
	}
	return nil
}

// datagramBurst is the arguments of sendmmsg and recvmmsg.
type datagramBurst struct {
	messages [burst]struct {
		header unix.Msghdr
		size   uint32
	}
	vectors [burst]unix.Iovec
	names   [burst]unix.RawSockaddrInet4
	data    [burst][datagramSize]byte
}

func newBurst() *datagramBurst {
	b := &datagramBurst{}
	for i := range b.messages {
		b.vectors[i] = unix.Iovec{Base: &b.data[i][0], Len: datagramSize}
		b.messages[i].header = unix.Msghdr{Iov: &b.vectors[i], Iovlen: 1, Name: (*byte)(unsafe.Pointer(&b.names[i])), Namelen: unix.SizeofSockaddrInet4}
	}
	return b
}

func (b *datagramBurst) receive(fd int) int {
	n, _, _ := unix.Syscall6(unix.SYS_RECVMMSG, uintptr(fd), uintptr(unsafe.Pointer(&b.messages)), burst, unix.MSG_WAITFORONE, 0, 0)
	return max(int(n), 0)
}

// flood sends separate datagrams as fast as it can, to a connected socket's
// peer if to is nil. Only those that arrive count, so errors do not matter.
func flood(fd int, to *unix.RawSockaddrInet4, length time.Duration) {
	b := newBurst()
	for i := range b.messages {
		b.messages[i].header.Name = (*byte)(unsafe.Pointer(to))
	}
	for start := time.Now(); time.Since(start) < length; {
		_, _, _ = unix.Syscall6(unix.SYS_SENDMMSG, uintptr(fd), uintptr(unsafe.Pointer(&b.messages)), burst, 0, 0, 0)
	}
}
