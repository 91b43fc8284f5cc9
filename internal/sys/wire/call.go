package wire

import (
	"context"
	"io"
)

// Call is a protocol in which a connection carries one request and its reply.
type Call[Request, Reply any] struct {
	Request Format[Request]
	Reply   Format[Reply]
}

// Do sends a request and waits for the reply, until ctx ends. It closes conn.
func (c Call[Request, Reply]) Do(ctx context.Context, conn io.ReadWriteCloser, request Request) (Reply, error) {
	return until(ctx, conn, func() (reply Reply, _ error) {
		if err := c.Request.Write(conn, request); err != nil {
			return reply, err
		}
		return c.Reply.Read(conn)
	})
}

// Answer reads a request and sends the reply. If handle fails, it sends none.
func (c Call[Request, Reply]) Answer(conn io.ReadWriter, handle func(Request) (Reply, error)) error {
	request, err := c.Request.Read(conn)
	if err != nil {
		return err
	}
	reply, err := handle(request)
	if err != nil {
		return err
	}
	return c.Reply.Write(conn, reply)
}
