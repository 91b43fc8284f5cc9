// Package duplex relays TCP connections.
package duplex

import (
	"errors"
	"io"
	"net"
	"sync"
	"time"
)

// Accept hands each client of a TCP listener to a goroutine of its own, until the listener is closed.
func Accept(l net.Listener, handle func(*net.TCPConn)) {
	for {
		if client, err := l.Accept(); err == nil {
			go handle(client.(*net.TCPConn))
		} else if errors.Is(err, net.ErrClosed) {
			return
		} else {
			time.Sleep(100 * time.Millisecond) // Out of descriptors.
		}
	}
}

// Join copies each connection to the other until both have ended, and closes them. It passes
// on a half-close, and resets both if either fails, so that a cut never looks like an end.
func Join(a, b *net.TCPConn) {
	defer a.Close()
	defer b.Close()
	pass := func(to, from *net.TCPConn) {
		if _, err := io.Copy(to, from); err != nil {
			Reset(a)
			Reset(b)
		} else {
			_ = to.CloseWrite() // The other copy learns of a peer that has gone.
		}
	}
	var back sync.WaitGroup
	back.Go(func() { pass(a, b) })
	pass(b, a)
	back.Wait()
}

// Reset closes a connection so that its peer gets an error.
func Reset(c *net.TCPConn) {
	_ = c.SetLinger(0) // It fails only for one that is closed.
	c.Close()
}
