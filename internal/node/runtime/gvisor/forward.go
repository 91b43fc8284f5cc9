package gvisor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"time"

	"kelp/internal/contract/nodefs"
)

// quietEnd is how long a program may be silent once its client has finished
// sending. Nothing tells such a client from one that is gone.
const quietEnd = 30 * time.Second

// Forward joins stream to a TCP port on a sandbox's loopback, through a process in
// the sandbox. runsc's own port-forward drops what a slow reader has no room for,
// ends both directions with the first, and does not try IPv6.
func Forward(ctx context.Context, sandbox string, port int32, stream io.ReadWriter) error {
	program, err := os.Open(nodefs.Bin + "/kelp-shim")
	if err != nil {
		return err
	}
	defer program.Close()
	var said bytes.Buffer
	cmd := runsc(ctx, nil, "exec", "--exec-fd=3", "--env=GOMAXPROCS=1", sandbox, "kelp-shim", Command, "dial", strconv.Itoa(int(port)))
	cmd.ExtraFiles, cmd.Stdout, cmd.Stderr = []*os.File{program}, stream, &said
	// With cmd.Stdin, the end would wait for the client to send something.
	input, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	go func() {
		_, _ = io.Copy(input, stream)
		input.Close()
		// Unread data would hold up the client's other streams.
		_, _ = io.Copy(io.Discard, stream)
	}()
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%w: %.1000s", err, bytes.TrimSpace(said.Bytes()))
	}
	return nil
}

// dial is Forward's process in the sandbox.
func dial(port string, in io.Reader, out io.Writer) error {
	c, err := net.Dial("tcp4", "127.0.0.1:"+port)
	if err != nil {
		var err6 error
		if c, err6 = net.Dial("tcp6", "[::1]:"+port); err6 != nil {
			return err
		}
	}
	conn := c.(*net.TCPConn)
	defer conn.Close()
	sent := make(chan struct{})
	go func() {
		_, _ = io.Copy(struct{ io.Writer }{conn}, in) // If the program has gone, the read below says so.
		close(sent)
		_ = errors.Join(conn.CloseWrite(), conn.SetReadDeadline(time.Now().Add(quietEnd)))
	}()
	for buffer := make([]byte, 64<<10); ; {
		select {
		case <-sent:
			_ = conn.SetReadDeadline(time.Now().Add(quietEnd))
		default:
		}
		n, err := conn.Read(buffer)
		if errors.Is(err, io.EOF) || errors.Is(err, os.ErrDeadlineExceeded) {
			return nil
		} else if err != nil {
			return err
		}
		if _, err := out.Write(buffer[:n]); err != nil {
			return err
		}
	}
}
