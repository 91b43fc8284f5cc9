package shim

import (
	"context"
	"fmt"
	"path/filepath"

	"kelp/internal/contract/nodefs"
	"kelp/internal/node/runtime/direct"
	"kelp/internal/node/runtime/intercept"
	"kelp/internal/node/runtime/singleid"
	"kelp/internal/node/runtime/spec"
	"kelp/internal/node/runtime/tracer"
)

// takeCalls answers the system calls that the container's features need, and rewrites
// its spec to ask for that. The spec of a container with no such feature is not read.
func (p *pod) takeCalls(ctx context.Context, c *container) error {
	if !c.SingleID && !c.DirectSockets && !c.CgroupType {
		return nil
	}
	ctx = context.WithoutCancel(ctx)
	config, err := spec.Read(c.Bundle)
	if err != nil {
		return err
	}
	var features []intercept.Feature
	if c.CgroupType {
		features = append(features, cgroupType)
	}
	// Only the calls about IDs and about sockets are worth tracing a program for.
	var guard *tracer.Tracer
	if c.SingleID {
		if c.ids, err = singleid.Fit(filepath.Join(c.Bundle, "rootfs"), config, &p.tracer); err != nil {
			return err
		} else if c.ids != nil {
			features, guard = append(features, c.ids.Feature(ctx)), &p.tracer
		}
	}
	if c.DirectSockets {
		// They are shared by the pod's containers, as its ports are.
		if p.direct == nil {
			if p.direct, err = direct.Open(config); err != nil {
				return fmt.Errorf("prepare the pod's direct sockets: %w", err)
			}
		}
		features, guard = append(features, p.direct.Feature()), &p.tracer
	}
	if len(features) > 0 {
		if c.calls, err = intercept.Listen(ctx, nodefs.Run+"/seccomp-"+c.ID, config.Linux, guard, features...); err != nil {
			return err
		}
	}
	return spec.Write(c.Bundle, config)
}
