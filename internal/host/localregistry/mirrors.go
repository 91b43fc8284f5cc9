package localregistry

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"kelp/internal/sys/untrusted"
	"kelp/internal/sys/wire"
)

// mirrorEvery is how often the other copies of the registry are asked for their changes.
const mirrorEvery = 5 * time.Second

var nodesFormat = wire.Format[[]string]{MaxBytes: 16 << 10, MaxValues: 64}

// Mirrors has a Mirror of each other control-plane node's registry. Each goes at its
// own pace, so that a node that is lost holds up no other.
type Mirrors struct {
	Images Images
	// Node reaches this host's node, which lists the others at / and has the /v2 of each at /NAME.
	Node http.RoundTripper

	mu     sync.Mutex
	byNode map[string]*nodeMirror
}

type nodeMirror struct {
	Mirror
	// busy is held while it catches up.
	busy sync.Mutex
	// failure is that of the last try. The Mirrors' mu guards it.
	failure error
}

// Run keeps catching up until ctx ends.
func (m *Mirrors) Run(ctx context.Context) {
	for tick := time.Tick(mirrorEvery); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
		all, _ := m.list(ctx) // A node that does not answer is reported by its own check.
		for _, mirror := range all {
			if mirror.busy.TryLock() {
				go m.catchUp(ctx, mirror)
			}
		}
	}
}

// CatchUp returns once all that was pushed on the other nodes is here, or says what may be missing.
func (m *Mirrors) CatchUp(ctx context.Context) error {
	all, err := m.list(ctx)
	if err != nil {
		return fmt.Errorf("the registry may lack what was pushed on other nodes: %s", untrusted.Text(err.Error()))
	}
	var mirrors sync.WaitGroup
	for _, mirror := range all {
		mirrors.Go(func() {
			mirror.busy.Lock()
			m.catchUp(ctx, mirror)
		})
	}
	mirrors.Wait()
	return errors.Join(m.Failures()...)
}

// catchUp releases mirror.busy.
func (m *Mirrors) catchUp(ctx context.Context, mirror *nodeMirror) {
	defer mirror.busy.Unlock()
	err := mirror.CatchUp(ctx)
	m.mu.Lock()
	defer m.mu.Unlock()
	mirror.failure = err
}

// Failures has one for each node with which the last try did not catch up.
func (m *Mirrors) Failures() (all []error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, node := range slices.Sorted(maps.Keys(m.byNode)) {
		if err := m.byNode[node].failure; err != nil {
			all = append(all, errors.New(untrusted.Text(fmt.Sprintf("the registry may lack what was pushed on the node %.63s: %.800v", node, err))))
		}
	}
	return all
}

// list returns the mirrors of the nodes that have a registry now.
func (m *Mirrors) list(ctx context.Context) ([]*nodeMirror, error) {
	ctx, cancel := context.WithTimeout(ctx, answerTime)
	defer cancel()
	answer, err := m.ask(ctx, http.MethodGet, "")
	if err != nil {
		return nil, err
	}
	defer answer.Body.Close()
	nodes, err := nodesFormat.Read(answer.Body)
	if err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	current := map[string]*nodeMirror{}
	for _, node := range nodes {
		if current[node] = m.byNode[node]; current[node] == nil {
			current[node] = &nodeMirror{Mirror: Mirror{Images: m.Images, Ask: func(ctx context.Context, method, path string) (*http.Response, error) {
				return m.ask(ctx, method, node+path)
			}}}
		}
	}
	m.byNode = current
	return slices.Collect(maps.Values(current)), nil
}

func (m *Mirrors) ask(ctx context.Context, method, path string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, "http://node/"+path, nil)
	if err != nil {
		return nil, err
	}
	answer, err := m.Node.RoundTrip(request)
	if err != nil || answer.StatusCode == http.StatusOK {
		return answer, err
	}
	defer answer.Body.Close()
	text, _ := io.ReadAll(io.LimitReader(answer.Body, 500))
	return nil, errors.New(strings.TrimSpace(answer.Status + " " + string(text)))
}
