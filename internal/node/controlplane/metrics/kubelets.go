package metrics

import (
	"context"
	"maps"
	"sync"
	"time"

	"k8s.io/klog/v2"
)

const (
	// keepFor bounds how often a kubelet is read, however many ask.
	keepFor = 5 * time.Second
	// maxWindow is the age past which a reading no longer starts a rate.
	maxWindow = time.Minute
	// readTimeout bounds the wait for a kubelet.
	readTimeout = 20 * time.Second
)

// kubelets reads nodes on demand, and remembers the last reading of each.
type kubelets struct {
	fetch fetchFunc

	mu    sync.Mutex
	nodes map[string]*kubelet
}

type kubelet struct {
	mu    sync.Mutex
	asked time.Time
	last  reading
	usage map[subject]usage
}

func newKubelets(fetch fetchFunc) *kubelets {
	return &kubelets{fetch: fetch, nodes: map[string]*kubelet{}}
}

// forget drops the readings of the nodes that are gone.
func (k *kubelets) forget(gone func(node string) bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	maps.DeleteFunc(k.nodes, func(name string, _ *kubelet) bool { return gone(name) })
}

// usage returns the figures of each node. One that does not answer has none.
func (k *kubelets) usage(ctx context.Context, nodes []string) map[string]map[subject]usage {
	all := map[string]map[subject]usage{}
	var reads sync.WaitGroup
	for _, name := range nodes {
		reads.Go(func() {
			found := k.usageOf(ctx, name)
			k.mu.Lock()
			defer k.mu.Unlock()
			all[name] = found
		})
	}
	reads.Wait()
	return all
}

func (k *kubelets) usageOf(ctx context.Context, name string) map[subject]usage {
	k.mu.Lock()
	if k.nodes[name] == nil {
		k.nodes[name] = &kubelet{}
	}
	node := k.nodes[name]
	k.mu.Unlock()

	node.mu.Lock()
	defer node.mu.Unlock()
	age := time.Since(node.asked)
	if age < keepFor {
		return node.usage
	}
	// Others wait for this reading too, so it outlives its request.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), readTimeout)
	defer cancel()
	earlier := node.last
	var err error
	if earlier == nil || age > maxWindow {
		if earlier, err = k.read(ctx, name); err == nil {
			time.Sleep(minWindow + minWindow/10)
		}
	}
	if node.last = nil; err == nil {
		node.last, err = k.read(ctx, name)
	}
	if err != nil {
		klog.ErrorS(err, "Cannot read the resource metrics", "node", name)
	}
	node.asked, node.usage = time.Now(), between(earlier, node.last)
	return node.usage
}

func (k *kubelets) read(ctx context.Context, node string) (reading, error) {
	text, err := k.fetch(ctx, node)
	if err != nil {
		return nil, err
	}
	return parseReading(text)
}
