package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"kelp/internal/contract/podstop"
	"kelp/internal/host/keeper"
	"kelp/internal/host/state"
)

// stopNodes stops the pods of all the nodes at once, then the further nodes,
// and last nodes[0]. So each pod has the whole cluster for as long as it runs,
// and no node is away for so long that its pods are evicted. When cutShort is
// closed, the pods that are left are killed. finish sees one node's stop through.
func stopNodes(ctx context.Context, nodes []state.Cluster, cutShort <-chan struct{}, p Progress, finish func(state.Cluster) error) error {
	holds := make([]io.Closer, len(nodes))
	var draining sync.WaitGroup
	for i, node := range nodes {
		draining.Go(func() { holds[i] = drain(ctx, node, cutShort, p) })
	}
	draining.Wait()
	release := func(hold io.Closer) {
		if hold != nil {
			hold.Close()
		}
	}
	defer release(holds[0])
	for _, hold := range holds[1:] {
		release(hold)
	}
	if ctx.Err() != nil {
		return fmt.Errorf("%w; the stop goes on", context.Cause(ctx))
	}
	if err := atOnce(nodes[1:], finish); err != nil {
		return err
	}
	release(holds[0])
	return finish(nodes[0])
}

// drain waits for the end of a node's pods, and returns what holds the rest of
// the node. That is nil if its keeper is absent, silent or from an older kelp.
func drain(ctx context.Context, node state.Cluster, cutShort <-chan struct{}, p Progress) io.Closer {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	silence := time.AfterFunc(answerTime, cancel)
	defer silence.Stop()
	kill := func() {
		if err := client(node).CutShort(ctx); err != nil && ctx.Err() == nil && !errors.Is(err, keeper.ErrAbsent) {
			_ = client(node).StopNow(ctx) // An older kelp's keeper knows only this.
		}
	}
	select {
	case <-cutShort:
		kill()
	default:
		go func() {
			select {
			case <-cutShort:
				kill()
			case <-ctx.Done():
			}
		}()
	}
	shown := &waitingPods{p: p, began: time.Now(), done: map[string]func(){}}
	hold, err := client(node).Drain(ctx, func(d keeper.Drain) {
		silence.Reset(answerTime)
		shown.show(d.Progress)
	})
	if errors.Is(err, keeper.ErrAbsent) {
		shown.show(podstop.Progress{}) // They have ended with it.
	}
	return hold
}

const (
	// quickStop is how long a pod may take to stop without being named.
	quickStop = time.Second
	// podsShown is how many of a node's pods are named at a time.
	podsShown = 10
)

// waitingPods shows the pods that a stop waits for, as a step each.
type waitingPods struct {
	p     Progress
	began time.Time
	done  map[string]func()
	notes int
}

func (w *waitingPods) show(now podstop.Progress) {
	for ; w.notes < len(now.Notes); w.notes++ {
		w.p.Note(now.Notes[w.notes])
	}
	for name, done := range w.done {
		if !slices.ContainsFunc(now.Waiting, func(pod podstop.Pod) bool { return pod.Name == name }) {
			done()
			delete(w.done, name)
		}
	}
	for _, pod := range now.Waiting {
		if w.done[pod.Name] == nil && len(w.done) < podsShown && time.Since(w.began) >= quickStop {
			w.done[pod.Name] = w.p.Step(fmt.Sprintf("Waiting up to %ds for pod %s", pod.GraceSeconds, pod.Name))
		}
	}
}
