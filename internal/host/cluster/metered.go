package cluster

import (
	"context"
	"fmt"
	"io"
	"sync/atomic"
)

// DetailedProgress is a Progress whose steps can say how far they have come.
type DetailedProgress interface {
	Progress
	Detail(step string, detail func() string) (stop func())
}

// metered is a reader that counts, and ends with its context.
type metered struct {
	ctx context.Context
	r   io.Reader
	// size is 0 where it is not known.
	size int64
	read atomic.Int64
}

func (m *metered) Read(p []byte) (int, error) {
	if m.ctx.Err() != nil {
		return 0, context.Cause(m.ctx)
	}
	n, err := m.r.Read(p)
	m.read.Add(int64(n))
	return n, err
}

func (m *metered) String() string {
	if m.size == 0 {
		return fmt.Sprintf("%d MB", m.read.Load()/1e6)
	}
	return fmt.Sprintf("%d of %d MB", m.read.Load()/1e6, m.size/1e6)
}

// during runs work as a step that shows how much has been read.
func (m *metered) during(p DetailedProgress, step string, work func() error) error {
	done, stop := p.Step(step), p.Detail(step, m.String)
	err := work()
	if stop(); err == nil {
		done()
	}
	return err
}
