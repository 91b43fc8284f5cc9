package image

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestTheReserveFollowsTheKubeletsSettings(t *testing.T) {
	type m = map[string]any
	for want, settings := range map[int64]m{
		256 << 20: nil,
		2 << 30:   {"evictionHard": m{"nodefs.available": "2Gi"}},
		1e9:       {"evictionSoft": m{"imagefs.available": "10%", "memory.available": "50%"}},
		1 << 20:   {"evictionHard": m{"nodefs.available": "1Mi", "imagefs.available": nil}},
		0:         {"evictionHard": m{"nodefs.available": "0%", "imagefs.available": "100%"}},
	} {
		if got := evictionThreshold(settings, 1e10); got != want {
			t.Errorf("%v: got %d, want %d", settings, got, want)
		}
	}
}

func TestALoadIsRefusedOnlyIfReclaimingDoesNotHelp(t *testing.T) {
	free := int64(150)
	r := room{reserve: 100, free: func() (int64, error) { return free, nil }, reclaim: func() { free = 200 }}
	if err := r.need(50); err != nil || free != 150 {
		t.Errorf("what just fits: %d free, %v", free, err)
	}
	if err := r.need(60); err != nil {
		t.Errorf("what fits after reclaiming: %v", err)
	}
	if err := r.need(101); !errors.Is(err, noRoom{101, 200, 100}) {
		t.Errorf("what does not fit: %v", err)
	}
}

func TestTheFastestWriterIsStoppedWithinTheMargin(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var free atomic.Int64
		free.Store(10 << 30)
		r := room{reserve: 1 << 30, free: func() (int64, error) { return free.Load(), nil }}
		ctx, stop := context.WithCancelCause(t.Context())
		go r.watch(ctx, stop)
		for ; ctx.Err() == nil && free.Load() > 0; time.Sleep(time.Millisecond) {
			free.Add(-fastestWrite / 1000)
		}
		if over := r.reserve - free.Load(); over <= 0 || over > margin {
			t.Errorf("it was stopped %d bytes into the reserve, by %v", over, context.Cause(ctx))
		}
	})
}
