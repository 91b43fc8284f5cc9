package nodeapi

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/contract/snapshot"
	"kelp/internal/node/daemons/nodeapi/bounded"
	"kelp/internal/node/daemons/nodeapi/nodetls"
	"kelp/internal/node/snapshotpart"
)

const (
	// snapshotPath answers a POST with the node's part, and a GET with nothing.
	snapshotPath = "/snapshot"
	// failureTrailer says why a part has ended early.
	failureTrailer = "Kelp-Failure"
)

// partLimits bound what a node can make a save cost.
var partLimits = bounded.Limits{Bytes: 1 << 40, Silence: 5 * time.Minute, BytesPerSecond: 64 << 10}

func (s Server) serveSnapshot(w http.ResponseWriter, r *http.Request) {
	if r.Method != http.MethodPost {
		respond(w, struct{}{}, nil)
		return
	}
	request, err := snapshot.RequestFormat.Read(r.Body)
	if err != nil {
		respond(w, nil, err)
		return
	}
	w.Header().Set("Trailer", failureTrailer)
	w.WriteHeader(http.StatusOK)
	if err := snapshotpart.Write(r.Context(), s.Node, request, w); err != nil {
		w.Header().Set(failureTrailer, strconv.QuoteToASCII(fmt.Sprintf("%.*s", maxError, err)))
	}
}

// A Peer is another member of the cluster.
type Peer struct {
	Name string
	// Err is set if it cannot give its part of a snapshot.
	Err error

	target target
}

// HasRegistry reports whether the peer has a copy of the cluster's registry.
func (p Peer) HasRegistry() bool { return p.target.hasRegistry }

// SnapshotPeers asks each of the other members whether it can give its part.
func SnapshotPeers(ctx context.Context, n *plan.Node) ([]Peer, error) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	nodes, err := choose(ctx, n, nil)
	nodes = slices.DeleteFunc(nodes, func(t target) bool { return t.name == n.Name })
	peers := make([]Peer, len(nodes))
	var calls sync.WaitGroup
	for i, node := range nodes {
		calls.Go(func() {
			peers[i] = Peer{node.name, node.request(ctx, http.MethodGet, snapshotPath, nil, &struct{}{}), node}
		})
	}
	calls.Wait()
	return peers, errors.Unwrap(err)
}

// ReadPart passes the peer's part of a snapshot to read.
func (p Peer) ReadPart(ctx context.Context, request snapshot.Request, read func(io.Reader) error) error {
	transport := nodetls.Transport(nodefs.Admin)
	transport.ResponseHeaderTimeout = partLimits.Silence
	defer transport.CloseIdleConnections()
	response, err := p.target.call(ctx, transport, http.MethodPost, snapshotPath, snapshot.RequestFormat.Input(request))
	if err != nil {
		return err
	}
	defer response.Body.Close()
	err = read(partLimits.Reader(response.Body))
	if failure, _ := strconv.Unquote(response.Trailer.Get(failureTrailer)); err != nil && failure != "" {
		return fmt.Errorf("%.*s", maxError, failure)
	}
	return err
}
