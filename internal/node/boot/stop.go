package boot

import (
	"context"
	"fmt"
	"os"
	"time"

	"kelp/internal/contract/podstop"
	"kelp/internal/sys/supervise"
)

// recordStop returns a context that ends after ctx, once the stop is on record.
// The keeper has mostly seen to that. But a host that shuts down signals all
// processes at once, and a container may exit on it before init hears of it.
func recordStop(ctx context.Context) context.Context {
	const headStart = time.Second
	recorded, done := context.WithCancel(context.Background())
	context.AfterFunc(ctx, func() {
		defer done()
		if err := podstop.Begin(time.Now().Add(-headStart)); err != nil {
			fmt.Fprintln(os.Stderr, "record the stop:", err)
		}
	})
	return recorded
}

// stopPods gives the pods a short time to stop, if the keeper has not stopped
// them, as after a failure. It is not containerd's own job, since pods outlive
// a restart of containerd.
func stopPods(reaper *supervise.Reaper) {
	const grace = 10 * time.Second
	if _, err := os.Stat(podstop.DoneFile); err == nil {
		return
	}
	cmd := kube(podstop.Command)
	cmd.Stderr = os.Stderr
	input, err := cmd.StdinPipe()
	if err != nil {
		fmt.Fprintln(os.Stderr, "stop the pods:", err)
		return
	}
	defer time.AfterFunc(grace, func() { input.Close() }).Stop()
	exited, err := reaper.Start(cmd)
	if err != nil {
		fmt.Fprintln(os.Stderr, "stop the pods:", err)
		return
	}
	<-exited
}
