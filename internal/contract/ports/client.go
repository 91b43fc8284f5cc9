package ports

import (
	"context"
	"net"
	"sync"
	"time"
)

const redialDelay = 100 * time.Millisecond

// Client keeps the agent supplied with the node's latest set of listeners,
// across restarts of either. The agent keeps the last set while no client is
// connected, so call Set only once the set is complete.
type Client struct {
	socket  string
	changed chan struct{}

	mu     sync.Mutex
	wanted *Request
}

// NewClient makes a client of the agent's socket at this path.
func NewClient(socket string) *Client {
	return &Client{socket: socket, changed: make(chan struct{}, 1)}
}

// Set replaces the set of listeners, and keeps the slice. It does not block.
func (c *Client) Set(listeners []Listener) {
	c.mu.Lock()
	c.wanted = &Request{Listeners: listeners}
	c.mu.Unlock()
	c.nudge()
}

func (c *Client) nudge() {
	select {
	case c.changed <- struct{}{}:
	default:
	}
}

// Run talks to the agent until ctx ends. It calls report, one call at a time,
// with all results whenever any changes. A report can trail the latest Set.
func (c *Client) Run(ctx context.Context, report func([]Result)) {
	for {
		var dialer net.Dialer
		if conn, err := dialer.DialContext(ctx, "unix", c.socket); err == nil {
			c.exchange(ctx, conn, report)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(redialDelay):
		}
	}
}

// exchange returns when the connection fails. The agent logs why.
func (c *Client) exchange(ctx context.Context, conn net.Conn, report func([]Result)) {
	ctx, hangUp := context.WithCancel(ctx)
	var sender sync.WaitGroup
	defer sender.Wait()
	defer hangUp()
	context.AfterFunc(ctx, func() { conn.Close() })

	c.nudge()
	sender.Go(func() {
		defer hangUp()
		for {
			select {
			case <-ctx.Done():
				return
			case <-c.changed:
			}
			c.mu.Lock()
			wanted := c.wanted
			c.mu.Unlock()
			if wanted != nil && RequestFormat.Write(conn, *wanted) != nil {
				return
			}
		}
	})
	for reports := ReportFormat.NewReader(conn); ; {
		r, err := reports.Read()
		if err != nil {
			return
		}
		report(r.Results)
	}
}
