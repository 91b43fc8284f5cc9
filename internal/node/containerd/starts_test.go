package containerd

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func TestOnlyStartsOutlastTheirCaller(t *testing.T) {
	const hangsUp = time.Second
	for _, c := range []struct {
		req          any
		allows, want time.Duration
	}{
		{&cri.RunPodSandboxRequest{}, time.Minute, startTime},
		{&cri.CreateContainerRequest{}, time.Minute, startTime},
		{&cri.StartContainerRequest{}, time.Hour, time.Hour},
		// A second Ctrl-C ends a stop's grace in this way, and a probe's timeout its command.
		{&cri.StopContainerRequest{}, time.Minute, hangsUp},
		{&cri.ExecSyncRequest{}, time.Minute, hangsUp},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), c.allows)
			defer cancel()
			time.AfterFunc(hangsUp, cancel)
			began := time.Now()
			_, _ = finishStarts(ctx, c.req, nil, func(ctx context.Context, _ any) (any, error) { return <-ctx.Done(), nil })
			if got := time.Since(began); got != c.want {
				t.Errorf("a %T that hangs ends after %v, want %v", c.req, got, c.want)
			}
		})
	}
}
