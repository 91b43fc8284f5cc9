package main

import (
	"context"

	"github.com/containerd/containerd/events"
	"github.com/containerd/containerd/runtime"
	"github.com/containerd/containerd/runtime/v2/shim"
	"github.com/containerd/log"
)

// publisher sends a container's events to containerd.
type publisher struct{ shim.Publisher }

// Publish never fails, since upstream would panic, and so end the container,
// whenever containerd restarts. The publisher below tries again by itself.
func (p publisher) Publish(ctx context.Context, topic string, event events.Event) error {
	// The cgroup that upstream watches is the whole login's, not the container's.
	if topic == runtime.TaskOOMEventTopic {
		return nil
	}
	if err := p.Publisher.Publish(ctx, topic, event); err != nil {
		log.G(ctx).WithError(err).Warn("send an event to containerd")
	}
	return nil
}
