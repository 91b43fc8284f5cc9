package agent

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"kelp/internal/contract/ports"
)

const (
	// retryEvery is how often failed listeners are tried again, and the host's
	// address looked up.
	retryEvery = time.Second
	// requestRate bounds the node's requests and connections, each a second.
	requestRate  = 50
	writeTimeout = 5 * time.Second
	// maxResults leaves room to tell some listeners that they are past the limit.
	maxResults = 2 * ports.MaxListeners
)

// control serves the node's requests for listeners. It talks to one connection,
// the newest, and keeps the last request when that goes.
type control struct {
	reconcile func(context.Context, []ports.Listener) []ports.Result
	latest    atomic.Pointer[[]ports.Result]
	pauses    chan pause
}

// A pause is work that must not run beside reconcile. It gets the node's latest request.
type pause struct {
	work func([]ports.Listener) error
	done chan error
}

type request struct {
	from      net.Conn
	listeners []ports.Listener
}

func newControl(reconcile func(context.Context, []ports.Listener) []ports.Result) *control {
	c := &control{reconcile: reconcile, pauses: make(chan pause)}
	c.latest.Store(&[]ports.Result{})
	return c
}

func (c *control) results() []ports.Result { return *c.latest.Load() }

// pause returns once work is done, and the results show it.
func (c *control) pause(ctx context.Context, work func([]ports.Listener) error) error {
	p := pause{work, make(chan error)}
	select {
	case c.pauses <- p:
		return <-p.done
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (c *control) serve(ctx context.Context, listener net.Listener) error {
	defer listener.Close()
	requests, failed := make(chan request), make(chan error, 1)
	go func() { failed <- acceptNodes(ctx, listener, requests) }()

	var current request
	for {
		var retry <-chan time.Time
		if len(current.listeners) > 0 {
			retry = time.After(retryEvery)
		}
		select {
		case <-ctx.Done():
			return nil
		case err := <-failed:
			return err
		case current = <-requests:
			c.round(ctx, current, true)
		case <-retry:
			c.round(ctx, current, false)
		case p := <-c.pauses:
			err := p.work(current.listeners)
			if len(current.listeners) > 0 {
				c.round(ctx, current, false)
			}
			p.done <- err
		}
	}
}

// round acts on a request, and reports to the node if it has just asked or the results are new.
func (c *control) round(ctx context.Context, r request, asked bool) {
	results := c.reconcile(ctx, r.listeners)
	if !asked && reflect.DeepEqual(results, c.results()) {
		return
	}
	logChanges(c.results(), results)
	c.latest.Store(&results)
	if r.from.SetWriteDeadline(time.Now().Add(writeTimeout)) != nil || ports.ReportFormat.Write(r.from, ports.Report{Results: results}) != nil {
		r.from.Close()
	}
}

func acceptNodes(ctx context.Context, listener net.Listener, requests chan<- request) error {
	pace := rate.NewLimiter(requestRate, requestRate)
	hangUp := func() {}
	for pace.Wait(ctx) == nil {
		conn, err := listener.Accept()
		if hangUp(); ctx.Err() != nil {
			break
		} else if err != nil {
			return err
		}
		ctx, cancel := context.WithCancel(ctx)
		done := make(chan struct{})
		hangUp = func() {
			cancel()
			<-done
		}
		context.AfterFunc(ctx, func() { conn.Close() })
		go func() {
			defer close(done)
			defer cancel()
			readRequests(ctx, conn, pace, requests)
		}()
	}
	return nil
}

func readRequests(ctx context.Context, conn net.Conn, pace *rate.Limiter, requests chan<- request) {
	for reader := ports.RequestFormat.NewReader(conn); pace.Wait(ctx) == nil; {
		r, err := reader.Read()
		if err != nil {
			if ctx.Err() == nil && !errors.Is(err, io.EOF) {
				slog.Warn("dropped the node's connection", "error", ports.Printable(err.Error()))
			}
			return
		}
		select {
		case requests <- request{conn, slices.Clone(r.Listeners[:min(len(r.Listeners), maxResults)])}:
		case <-ctx.Done():
		}
	}
}

func logChanges(before, after []ports.Result) {
	old := map[string]ports.Result{}
	for _, r := range before {
		old[r.ID] = r
	}
	for _, r := range after {
		switch was := old[r.ID]; {
		case r.Problem != "" && r.Problem != was.Problem:
			slog.Warn(r.Message(), "owner", r.Owner)
		case r.Problem == "" && !slices.Equal(r.Addresses, was.Addresses):
			slog.Info("published", "owner", r.Owner, "protocol", r.Protocol, "addresses", r.Addresses)
		}
	}
}
