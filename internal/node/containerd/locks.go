package containerd

import (
	"context"
	"sync"
)

// keyedLocks keeps two pulls from unpacking one layer at once. Upstream's type
// for this is internal.
type keyedLocks struct {
	// held maps a key to a channel that is closed on its release.
	held sync.Map
}

func (l *keyedLocks) Lock(ctx context.Context, key string) error {
	for {
		released, taken := l.held.LoadOrStore(key, make(chan struct{}))
		if !taken {
			return nil
		}
		select {
		case <-released.(chan struct{}):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (l *keyedLocks) Unlock(key string) {
	if released, ok := l.held.LoadAndDelete(key); ok {
		close(released.(chan struct{}))
	}
}
