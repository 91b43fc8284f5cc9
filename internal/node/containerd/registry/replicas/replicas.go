// Package replicas reads from several copies of the cluster's registry as from one. A
// copy may be down, or may not have caught up with a push yet.
package replicas

import (
	"context"
	"io"
	"net/http"
	"path"
	"strconv"
	"strings"
	"time"

	"kelp/internal/contract/registries"
)

// graceTime is how long the other copies have to answer once one has the tag.
const graceTime = 3 * time.Second

// Transport sends each read to all Hosts, whatever host it names.
type Transport struct {
	Hosts []string
	Next  http.RoundTripper
}

type answer struct {
	index    int
	response *http.Response
	err      error
}

func (a answer) found() bool {
	return a.err == nil && a.response.StatusCode < http.StatusMultipleChoices
}

// changed is 0 for a copy that has never heard of the tag, and -1 for one that has failed.
func (a answer) changed() int64 {
	if a.err != nil || a.response.StatusCode >= http.StatusInternalServerError {
		return -1
	}
	stamp, _ := strconv.ParseInt(a.response.Header.Get(registries.ChangedHeader), 10, 64)
	return stamp
}

func (a answer) drop() {
	if a.response != nil {
		a.response.Body.Close()
	}
}

// RoundTrip returns the newest answer for a tag, and for a digest the first that has it.
func (t Transport) RoundTrip(r *http.Request) (*http.Response, error) {
	byDigest := strings.Contains(path.Base(r.URL.Path), ":")
	answers, cancels := make(chan answer, len(t.Hosts)), make([]context.CancelFunc, len(t.Hosts))
	for i, host := range t.Hosts {
		ctx, cancel := context.WithCancel(r.Context())
		cancels[i] = cancel
		read := r.Clone(ctx)
		read.URL.Host, read.Host = host, host
		go func() {
			response, err := t.Next.RoundTrip(read)
			answers <- answer{i, response, err}
		}()
	}
	best, left := <-answers, len(t.Hosts)-1
	var late <-chan time.Time
wait:
	for ; left > 0 && (!byDigest || !best.found()); left-- {
		if late == nil && best.found() {
			late = time.After(graceTime)
		}
		select {
		case next := <-answers:
			if next.changed() > best.changed() || next.found() && !best.found() && next.changed() == best.changed() {
				best, next = next, best
			}
			next.drop()
		case <-late:
			break wait
		}
	}
	for i, cancel := range cancels {
		if i != best.index || best.err != nil {
			cancel()
		}
	}
	go func() {
		for range left {
			(<-answers).drop()
		}
	}()
	if best.err == nil {
		best.response.Body = body{best.response.Body, cancels[best.index]}
	}
	return best.response, best.err
}

// body ends its request's context when it is closed.
type body struct {
	io.ReadCloser
	cancel context.CancelFunc
}

func (b body) Close() error {
	defer b.cancel()
	return b.ReadCloser.Close()
}
