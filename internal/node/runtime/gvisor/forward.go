package gvisor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/nodefs"
)

// dialerRest is how long a dialer outlives its last connection.
const dialerRest = 10 * time.Second

// A Forwarder joins streams to TCP ports on sandboxes' loopback. runsc's own
// port-forward drops what a slow reader has no room for, ends both directions with
// the first, and does not try IPv6. The zero value is ready.
type Forwarder struct {
	mu      sync.Mutex
	dialers map[string]*dialer
}

// A dialer is a process in a sandbox that makes all the connections there. One for
// each would take megabytes of the pod's memory.
type dialer struct {
	// requests is only written to, so the sandbox can send the node no descriptor.
	requests *os.File
	users    int
	// failure is set before ended is closed.
	ended   chan struct{}
	failure error
}

// Forward returns once the program at the port has finished sending.
func (f *Forwarder) Forward(sandbox string, port int32, stream io.ReadWriter) error {
	d, err := f.take(sandbox)
	if err != nil {
		return err
	}
	defer func() { time.AfterFunc(dialerRest, func() { f.release(sandbox, d) }) }()
	own, err := d.request(port)
	if err != nil {
		return err
	}
	defer own.close()
	go func() {
		_, _ = io.Copy(own.input, stream)
		own.input.Close()
		// Unread data would hold up the client's other streams.
		_, _ = io.Copy(io.Discard, stream)
	}()
	if _, err := io.Copy(stream, own.output); err != nil {
		return err
	}
	switch said, _ := io.ReadAll(io.LimitReader(own.verdict, maxMessage)); string(said) {
	case success:
		return nil
	case "":
		return d.cause()
	default:
		return errors.New(string(said))
	}
}

func (f *Forwarder) take(sandbox string) (*dialer, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	d := f.dialers[sandbox]
	if d == nil || d.hasEnded() {
		var err error
		if d, err = startDialer(sandbox); err != nil {
			return nil, err
		}
		if f.dialers == nil {
			f.dialers = map[string]*dialer{}
		}
		f.dialers[sandbox] = d
	}
	d.users++
	return d, nil
}

func (f *Forwarder) release(sandbox string, d *dialer) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if d.users--; d.users > 0 {
		return
	}
	d.requests.Close() // This ends its process.
	if f.dialers[sandbox] == d {
		delete(f.dialers, sandbox)
	}
}

func startDialer(sandbox string) (*dialer, error) {
	file, err := os.Open(nodefs.Bin + "/" + program)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	d, far := &dialer{requests: os.NewFile(uintptr(pair[0]), "requests"), ended: make(chan struct{})}, os.NewFile(uintptr(pair[1]), "requests")
	defer far.Close()
	cmd := runsc(context.Background(), nil, "exec", "--exec-fd=3", "--env=GOMAXPROCS=1", sandbox, program, "dial")
	cmd.ExtraFiles, cmd.Stdin = []*os.File{file}, far
	messages, err := cmd.StderrPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return nil, errors.Join(err, d.requests.Close())
	}
	go func() {
		said, _ := io.ReadAll(io.LimitReader(messages, maxMessage))
		_ = cmd.Wait() // Its state says how it ended.
		d.failure = fmt.Errorf("the process that forwards ports in the sandbox has ended (%s): %s", cmd.ProcessState, bytes.TrimSpace(said))
		close(d.ended)
	}()
	return d, nil
}

func (d *dialer) hasEnded() bool {
	select {
	case <-d.ended:
		return true
	default:
		return false
	}
}

// cause says why a connection got no verdict.
func (d *dialer) cause() error {
	select {
	case <-d.ended:
		return d.failure
	case <-time.After(dialerRest):
		return errors.New("the sandbox has dropped the connection")
	}
}

// request asks for a connection, and returns this side's ends of its pipes.
func (d *dialer) request(port int32) (own pipes, err error) {
	var far pipes
	var errs [3]error
	far.input, own.input, errs[0] = os.Pipe()
	own.output, far.output, errs[1] = os.Pipe()
	own.verdict, far.verdict, errs[2] = os.Pipe()
	defer far.close()
	if err = errors.Join(errs[:]...); err == nil {
		rights := unix.UnixRights(int(far.input.Fd()), int(far.output.Fd()), int(far.verdict.Fd()))
		err = unix.Sendmsg(int(d.requests.Fd()), []byte(strconv.Itoa(int(port))), rights, nil, unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT)
	}
	if err != nil {
		own.close()
	}
	return own, err
}
