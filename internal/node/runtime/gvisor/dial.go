package gvisor

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// A request to a dialer is a port number, with the dialer's ends of three pipes.
type pipes struct {
	// input goes to the program, and output comes from it.
	input, output *os.File
	// verdict follows the output. It is success, or an error's text.
	verdict *os.File
}

const (
	success    = "ok"
	maxMessage = 1000
	// quietEnd is how long a program may be silent once its client has finished
	// sending. Nothing tells such a client from one that is gone.
	quietEnd = 30 * time.Second
)

func (p pipes) close() {
	p.input.Close()
	p.output.Close()
	p.verdict.Close()
}

// serveRequests is a dialer's program. It reads requests from its standard input until that ends.
func serveRequests() error {
	port, control := make([]byte, 16), make([]byte, unix.CmsgSpace(3*4))
	for {
		n, controlSize, _, _, err := unix.Recvmsg(unix.Stdin, port, control, 0)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil || n == 0 {
			return err
		}
		p, err := readPipes(control[:controlSize])
		if err != nil {
			return err
		}
		go func(port string) {
			defer p.close()
			verdict := success
			if err := relay(port, p); err != nil {
				verdict = err.Error()
			}
			_, _ = io.WriteString(p.verdict, verdict) // The node may have stopped listening.
		}(string(port[:n]))
	}
}

func readPipes(control []byte) (pipes, error) {
	messages, err := unix.ParseSocketControlMessage(control)
	var fds []int
	if err == nil && len(messages) == 1 {
		fds, err = unix.ParseUnixRights(&messages[0])
	}
	if err != nil || len(fds) != 3 {
		return pipes{}, errors.Join(err, fmt.Errorf("a request came with %d descriptors", len(fds)))
	}
	// Go then waits for them without a thread each.
	open := func(fd int) *os.File {
		err = errors.Join(err, unix.SetNonblock(fd, true))
		return os.NewFile(uintptr(fd), "pipe")
	}
	p := pipes{open(fds[0]), open(fds[1]), open(fds[2])}
	return p, err
}

func relay(port string, p pipes) error {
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
		// If the program has gone, the read below says so.
		_, _ = io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{p.input})
		close(sent)
		_ = errors.Join(conn.CloseWrite(), conn.SetReadDeadline(time.Now().Add(quietEnd)))
	}()
	for buffer := make([]byte, 32<<10); ; {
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
		if _, err := p.output.Write(buffer[:n]); err != nil {
			return err
		}
	}
}
