package keeper

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/podstop"
	"kelp/internal/contract/shell"
	"kelp/internal/host/sandbox"
	"kelp/internal/sys/supervise"
	"kelp/internal/sys/untrusted"
)

// stopTime bounds the stop of the node's components, and the node's silence
// while its pods stop. The pods themselves take as long as their grace periods.
const stopTime = time.Minute

// Drain is how far the stop of a node's pods has come.
type Drain struct {
	podstop.Progress
	// Done is set once only the node's components are left to stop.
	Done bool `json:"done,omitempty"`
}

// stopper is the keeper's part in a stop.
type stopper struct {
	// running ends when the stop begins.
	running context.Context
	// graceful ends when the pods are to be killed, and alive when the whole node is.
	graceful, alive context.Context
	cutShort, kill  context.CancelFunc

	// The keeper's mu guards these. While there are holds, the components stay.
	drain Drain
	holds int
}

// begin returns a context that ends, with its cause, when k.end is called.
func (k *keeper) begin(ctx context.Context) context.Context {
	s := &k.stop
	s.alive, s.kill = context.WithCancel(context.Background())
	s.graceful, s.cutShort = context.WithCancel(s.alive)
	ctx, cancel := context.WithCancelCause(ctx)
	s.running = ctx
	k.end = func(cause error) {
		// Also in the middle of a stop.
		if errors.Is(cause, errKill) {
			s.kill()
		}
		cancel(cause)
	}
	return ctx
}

// stopNode stops the pods while all else still runs, and then the rest.
func (k *keeper) stopNode(ctx context.Context, box *sandbox.Sandbox) {
	var mayHavePods bool
	k.update(func() {
		k.stopping = true
		mayHavePods = slices.ContainsFunc(k.inside, func(s supervise.Status) bool { return s.Name == nodefs.Node && s.State != supervise.Waiting })
	})
	// After a failure, init gives the pods a short time instead.
	asked := ctx.Err() != nil && failure(ctx, context.Cause(ctx)) == nil
	var err error
	if asked && mayHavePods && k.stop.alive.Err() == nil {
		err = k.stopPods(box)
	}
	k.update(func() {
		drain := &k.stop.drain
		if drain.Done, drain.Waiting = true, nil; err != nil && k.stop.alive.Err() == nil {
			drain.Notes = append(drain.Notes, fmt.Sprintf("the pods could not be stopped in order: %v", err))
		}
		for _, note := range drain.Notes {
			k.log.Print(note)
		}
	})
	k.awaitHolds()
	ctx, cancel := context.WithTimeout(k.stop.alive, stopTime)
	defer cancel()
	box.Stop(ctx)
}

// stopPods runs podstop.Command in the node, and keeps its progress.
func (k *keeper) stopPods(box *sandbox.Sandbox) error {
	ctx, cancel := context.WithCancelCause(k.stop.alive)
	defer cancel(nil)
	silence := time.AfterFunc(stopTime, func() { cancel(fmt.Errorf("the node did not answer for %s", stopTime)) })
	defer silence.Stop()
	conn, err := box.Dial(ctx)
	if err != nil {
		return err
	}
	input, inputW := io.Pipe()
	defer inputW.Close()
	defer context.AfterFunc(k.stop.graceful, func() {
		inputW.Close()
		time.AfterFunc(stopTime, func() { cancel(errors.New("they did not end when they were killed")) })
	})()
	reports, output := io.Pipe()
	read := make(chan struct{})
	go func() {
		defer close(read)
		defer reports.Close()
		for reader := podstop.ProgressFormat.NewReader(reports); ; {
			p, err := reader.Read()
			if err != nil {
				return
			}
			silence.Reset(stopTime)
			k.update(func() { k.stop.drain.Progress = printable(p) })
		}
	}()
	code, err := shell.Run(ctx, conn, shell.Request{Args: []string{"kelp-kube", podstop.Command}},
		shell.Streams{Stdin: input, Stdout: output, Stderr: io.Discard})
	output.Close()
	<-read
	if err == nil && code != 0 {
		err = fmt.Errorf("%s ended with exit code %d", podstop.Command, code)
	}
	return err
}

func printable(p podstop.Progress) podstop.Progress {
	for i := range p.Waiting {
		p.Waiting[i].Name = untrusted.Text(p.Waiting[i].Name)
	}
	for i := range p.Notes {
		p.Notes[i] = untrusted.Text(p.Notes[i])
	}
	return p
}

func (k *keeper) awaitHolds() {
	for {
		k.mu.Lock()
		holds, changed := k.stop.holds, k.changed
		k.mu.Unlock()
		if holds == 0 {
			return
		}
		select {
		case <-changed:
		case <-k.stop.graceful.Done():
			return
		}
	}
}

// reportDrain answers opDrain.
func (k *keeper) reportDrain(conn net.Conn) error {
	k.update(func() { k.stop.holds++ })
	defer k.update(func() { k.stop.holds-- })
	k.end(errStop)
	left := make(chan struct{})
	go func() {
		defer close(left)
		_, _ = io.Copy(io.Discard, conn)
	}()
	for {
		k.mu.Lock()
		drain, changed := k.stop.drain, k.changed
		k.mu.Unlock()
		if err := replyFormat.Write(conn, reply{Drain: &drain}); err != nil {
			return err
		}
		if drain.Done {
			<-left
			return nil
		}
		select {
		case <-changed:
		case <-time.After(time.Second):
		case <-left:
			return nil
		}
	}
}

// Drain begins a stop, and passes its progress to seen, at least once a second,
// until the pods have ended. The rest of the node runs on, for the pods of other
// nodes, until the caller closes the connection or ends.
func (c Client) Drain(ctx context.Context, seen func(Drain)) (io.Closer, error) {
	return c.call(ctx, request{Op: opDrain}, func(r reply) bool {
		seen(*r.Drain)
		return !r.Drain.Done
	})
}

// CutShort is Stop with no more time for the pods. The components still stop cleanly.
func (c Client) CutShort(ctx context.Context) error {
	return c.do(ctx, request{Op: opCutShort}, once)
}
