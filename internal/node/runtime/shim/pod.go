package shim

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"kelp/internal/node/runtime/direct"
	"kelp/internal/node/runtime/limits"
	"kelp/internal/node/runtime/proctree"
	"kelp/internal/node/runtime/tracer"
)

// pod is all that one shim keeps.
type pod struct {
	runtime string
	cpus    limits.CPUs
	tree    proctree.Tree
	tracer  tracer.Tracer

	// creating is held while a container is created, and guards direct.
	creating sync.Mutex
	direct   *direct.Pod

	// mu guards containers, and each container's processes.
	mu         sync.Mutex
	containers map[string]*container
}

func (p *pod) answer(ctx context.Context, r request) (answer reply) {
	if r.Timeout != 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, r.Timeout)
		defer cancel()
	}
	var err error
	switch r.Op {
	case opCreate:
		answer.PID, err = p.create(ctx, r)
	case opList:
		answer.Containers = p.list()
	case opShutdown:
		err = p.shutdown(ctx)
	default:
		answer, err = p.answerFor(ctx, r)
	}
	if err != nil {
		return reply{Error: err.Error(), Ended: errors.Is(err, ErrEnded)}
	}
	return answer
}

// answerFor answers a request about a process that exists. An exec is about its container's first.
func (p *pod) answerFor(ctx context.Context, r request) (answer reply, err error) {
	about := r.Target
	if r.Op == opExec {
		about.Exec = ""
	}
	c, process := p.find(about)
	if process == nil {
		return answer, ErrEnded
	}
	switch r.Op {
	case opStart:
		err = p.start(ctx, c)
	case opExec:
		answer.PID, err = p.exec(ctx, c, r)
	case opWait:
		// A new containerd would not read the output of a container that it finds stopped.
		if <-process.ended; about.Exec == "" {
			process.streams.drain()
		}
		answer.Exit = process.exit
	case opSignal:
		err = process.signal(unix.Signal(r.Signal))
		if err == nil && r.All && about.Exec == "" {
			c.signalOthers(unix.Signal(r.Signal))
		}
	case opResize:
		err = process.streams.resize(r.Width, r.Height)
	case opCloseIn:
		process.streams.closeStdin()
	case opPIDs:
		answer.PIDs = c.group.PIDs()
	case opDelete:
		if about.Exec == "" {
			return answer, p.delete(ctx, c)
		}
		process.streams.finish()
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(c.execs, about.Exec)
	default:
		err = fmt.Errorf("unknown request %q", r.Op)
	}
	return answer, err
}

func (p *pod) find(t Target) (*container, *process) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch c := p.containers[t.Container]; {
	case c == nil:
		return nil, nil
	case t.Exec == "":
		return c, c.first
	default:
		return c, c.execs[t.Exec]
	}
}

func (p *pod) all() []*container {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Values(p.containers))
}

func (p *pod) list() (all []Created) {
	for _, c := range p.all() {
		created := Created{Container: c.Container, PID: c.first.pid, Started: c.started.Load()}
		if c.first.hasEnded() && isClosed(c.first.streams.drained) {
			created.Exit = &c.first.exit
		}
		all = append(all, created)
	}
	return all
}

// shutdown keeps its lock, so that no container is made before the shim exits.
func (p *pod) shutdown(ctx context.Context) (err error) {
	p.creating.Lock()
	for _, c := range p.all() {
		err = errors.Join(err, p.delete(ctx, c))
	}
	if p.direct != nil {
		err = errors.Join(err, p.direct.Close())
	}
	ctx, cancel := context.WithTimeout(ctx, KillTimeout)
	defer cancel()
	return errors.Join(err, p.tree.KillStrays(ctx))
}
