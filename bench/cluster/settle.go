package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"kelp/bench/harness"
	"kelp/bench/kube"
)

// steadyShare is by how much of itself steady memory may still move. It is not
// zero because an idle cluster goes on allocating.
const steadyShare = 0.02

// settle reads megabytes once a second, until they have been steady for the
// whole of window. It returns the last reading.
func settle(ctx context.Context, window time.Duration, read func() (float64, error)) (float64, error) {
	ctx, cancel := context.WithTimeout(ctx, window+kube.Patience)
	defer cancel()
	needed := int(max(window/time.Second, 1)) + 1
	var readings []float64
	for {
		now, err := read()
		if err != nil {
			return 0, err
		}
		readings = append(readings[max(len(readings)-needed+1, 0):], now)
		if len(readings) == needed && slices.Max(readings)-slices.Min(readings) <= steadyShare*now {
			return now, nil
		}
		if err := harness.Sleep(ctx, time.Second); err != nil {
			return 0, fmt.Errorf("wait for steady memory, last at %.0f MB: %w", readings, err)
		}
	}
}
