package component

import (
	"context"
	"errors"
	"fmt"
)

// Parts runs the parts of a process side by side. The first to end, ends all.
type Parts struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
}

// NewParts returns an empty set, and a context that ends with it.
func NewParts(ctx context.Context) (*Parts, context.Context) {
	ctx, cancel := context.WithCancelCause(ctx)
	return &Parts{ctx, cancel}, ctx
}

// Go starts a part that should run until the context ends.
func (p *Parts) Go(name string, run func(context.Context) error) {
	go func() {
		err := run(p.ctx)
		if err == nil {
			err = errors.New("stopped by itself")
		}
		p.cancel(fmt.Errorf("%s: %w", name, err))
	}()
}

// Finish takes the result of starting the parts. Unless that failed, it waits
// for the end. It returns the first fault, or nil if parent asked for the end.
func (p *Parts) Finish(parent context.Context, startErr error) error {
	if startErr != nil {
		p.cancel(startErr)
	}
	<-p.ctx.Done()
	if parent.Err() != nil {
		return nil
	}
	return context.Cause(p.ctx)
}
