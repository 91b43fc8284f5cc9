// Package monitor owns a node's running containers, whichever runtime runs them. It
// does what the node's cgroups cannot: it measures containers, holds them to their
// memory and CPU limits, keeps the files up to date in which they see those limits,
// and pauses them for a snapshot. One census of /proc serves all of that.
//
// The monitor runs in containerd's process. It keeps a record in each container's
// bundle, from which the next process goes on.
package monitor

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/containerd/log"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sync/semaphore"

	"kelp/internal/node/runtime/limits"
	"kelp/internal/node/runtime/proctree"
	"kelp/internal/node/runtime/spec"
	"kelp/internal/sys/cgroup"
)

// Options are what a Monitor needs to know of its node.
type Options struct {
	Node limits.Node
	// Memory is the limit of the whole node, if it has one. A container with none of its own sees that.
	Memory uint64
	// Bundles is the folder with a bundle for each container, named by its ID.
	Bundles string
	// OOMKilled is called just before a container is killed for its memory.
	OOMKilled func(id string)
}

// Monitor follows the containers of one node.
type Monitor struct {
	options Options
	census  proctree.Census
	// changed wakes Run.
	changed chan struct{}
	// starts is shared by the containers that are starting, or else held whole by a pause.
	starts *semaphore.Weighted

	// mu is never held for a walk of page tables, or for a call to a sandbox.
	mu         sync.Mutex
	containers map[string]*container
	paused     bool
	cpuTimes   cpuTimes
	// confineErr is why the last container could not be put on its cores.
	confineErr error
}

type container struct {
	id, bundle string
	// processes are, for a container of gVisor, those of its whole sandbox.
	processes *proctree.Set
	gauge     gauge
	files     *limits.Files

	// The Monitor's lock guards the rest.
	record
	memory memoryWatch
	cpu    cpuWatch
}

// A gauge measures and kills a container, in the way that its runtime needs. Each
// call is given the latest sample of the container's processes.
type gauge interface {
	// held returns the memory that counts towards a limit. It is exact if it is above limit, unless that is 0.
	held(ctx context.Context, s proctree.Sample, limit uint64) (uint64, error)
	usage(ctx context.Context, s proctree.Sample) (proctree.Usage, error)
	kill(ctx context.Context) error
}

// New returns a Monitor of the containers that an earlier one has left records of.
func New(ctx context.Context, options Options) *Monitor {
	m := &Monitor{options: options, changed: make(chan struct{}, 1), starts: semaphore.NewWeighted(allStarts), containers: map[string]*container{}}
	for _, c := range loadRecords(ctx, options.Bundles) {
		if err := m.follow(c); err != nil {
			log.G(ctx).WithError(err).Debugf("container %s has ended while it had no monitor", c.id)
		}
	}
	return m
}

// Task is a container that has been created, and has not started yet.
type Task struct {
	ID string
	// PID is that of its first process, or of its gVisor sandbox.
	PID int
	// Spec is as containerd made it, with all its limits.
	Spec   *specs.Spec
	GVisor bool
}

// Add puts a container under its limits, and shows them to it.
func (m *Monitor) Add(t Task) error {
	c := &container{id: t.ID, bundle: m.options.Bundles + "/" + t.ID, record: record{PID: t.PID, Limits: limits.Of(t.Spec)}}
	c.Started, _ = proctree.Started(t.PID)
	if t.GVisor {
		if c.Sandbox = spec.SandboxID(t.Spec); c.isSandbox() {
			c.Limits = limits.OfPod(t.Spec)
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.follow(c); err != nil {
		return err
	}
	if !t.GVisor && !m.kernelCounts(c) {
		c.memory.held = c.processes.Sample().HeldAtMost
	}
	return m.apply(c)
}

func (m *Monitor) follow(c *container) (err error) {
	if started, ok := proctree.Started(c.PID); !ok || started != c.Started {
		return fmt.Errorf("process %d has ended", c.PID)
	}
	if c.Sandbox == "" || c.isSandbox() {
		if c.processes, err = m.census.Track(c.PID); err != nil {
			return err
		}
	} else if sandbox := m.containers[c.Sandbox]; sandbox != nil {
		c.processes = sandbox.processes
	} else {
		return fmt.Errorf("sandbox %s has ended", c.Sandbox)
	}
	if c.gauge = (&hostGauge{processes: c.processes}); c.Sandbox != "" {
		c.gauge = &sandboxGauge{container: c.id, socket: controlSocket(c.Sandbox), processes: c.processes}
	}
	c.files = limits.Open(c.bundle)
	c.memory.hurryUntil = time.Now().Add(youth)
	m.containers[c.id] = c
	return nil
}

// Update changes a container's limits.
func (m *Monitor) Update(id string, r *specs.LinuxResources) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := m.containers[id]
	if c == nil || c.isSandbox() {
		return nil
	}
	c.Limits, c.memory.seen = c.Limits.With(r), activity{}
	return m.apply(c)
}

// apply brings new limits into force.
func (m *Monitor) apply(c *container) error {
	m.wake()
	m.place(c)
	if err := m.show(c); err != nil {
		return fmt.Errorf("show the container its limits: %w", err)
	}
	return c.save()
}

func (m *Monitor) wake() {
	select {
	case m.changed <- struct{}{}:
	default:
	}
}

// Remove forgets a container that has ended.
func (m *Monitor) Remove(id string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := m.containers[id]
	if c == nil {
		return
	}
	delete(m.containers, id)
	if c.Sandbox == "" || c.isSandbox() {
		c.processes.Close()
	} else {
		m.place(c)
	}
}

// show brings a container's files up to date.
func (m *Monitor) show(c *container) error {
	f := limits.Figures{Limits: c.Limits, CPUs: m.cpusOf(c), Held: c.memory.held, User: c.User, System: c.System}
	if f.Memory = cmp.Or(f.Memory, m.options.Memory); !m.options.Node.Controls(cgroup.CPU) {
		f.Quota = uint64(f.Cores()) * limits.Period
	}
	return c.files.Show(f)
}

// Run enforces the limits until ctx ends. It sleeps while no container has one.
func (m *Monitor) Run(ctx context.Context) {
	var beat time.Time
	for {
		now := time.Now()
		onBeat := !now.Before(beat)
		if onBeat {
			beat = now.Add(slow)
		}
		var next <-chan time.Time
		switch watching, hurried := m.scan(ctx, now, onBeat); {
		case hurried:
			next = time.After(fast)
		case watching:
			next = time.After(time.Until(beat))
		}
		select {
		case <-ctx.Done():
			return
		case <-m.changed:
		case <-next:
		}
	}
}

// scan looks at each container with a limit on the beat, and between beats at those in a hurry.
func (m *Monitor) scan(ctx context.Context, now time.Time, onBeat bool) (watching, hurried bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	update := sync.OnceFunc(m.census.Update)
	var confined []*container
	for _, c := range m.containers {
		limited, hurries := m.memoryLimit(c) > 0, now.Before(c.memory.hurryUntil)
		if !limited && c.CPUs == nil {
			continue
		}
		watching, hurried = true, hurried || limited && hurries
		if !onBeat && (!limited || !hurries) {
			continue
		}
		update()
		sample := c.processes.Sample()
		m.watchMemory(ctx, c, sample)
		if onBeat && c.CPUs != nil {
			c.cpu.note(now, sample)
			confined = append(confined, c)
		}
	}
	if len(confined) > 0 {
		m.balance(ctx, now, confined)
	}
	return watching, hurried
}

// all returns the containers that match.
func (m *Monitor) all(match func(*container) bool) (found []*container) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, c := range m.containers {
		found = append(found, c)
	}
	return slices.DeleteFunc(found, func(c *container) bool { return !match(c) })
}
