package task

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/pkg/identifiers"
	upstreamshim "github.com/containerd/containerd/v2/pkg/shim"
	"github.com/containerd/log"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"kelp/internal/node/runtime/shim"
	"kelp/internal/node/runtime/singleid"
	"kelp/internal/node/runtime/spec"
)

const (
	// socketsDir has the socket of each pod's shim, named by the pod's sandbox.
	socketsDir = stateDir + "/shims"
	// logFIFO is the stderr of every shim, from which each containerd in turn copies to its own.
	logFIFO = stateDir + "/log"
	// shimTimeout is how long a shim may take to list its containers, or to exit.
	shimTimeout = 30 * time.Second
)

// shims starts and stops the pods' shims.
type shims struct {
	runtime  string
	singleID bool
	log      *os.File

	mu   sync.Mutex
	pods map[string]*pod
}

// pod is one pod's shim.
type pod struct {
	shim.Client
	id string
	// containers counts those that need the shim.
	containers int
	// process is nil if an earlier containerd started the shim.
	process *exec.Cmd
}

func podOf(id string, s *specs.Spec) string { return cmp.Or(spec.SandboxID(s), id) }

func newShims(runtime string, ids spec.IDs) (*shims, error) {
	if err := os.MkdirAll(socketsDir, 0o700); err != nil {
		return nil, err
	} else if err := unix.Mkfifo(logFIFO, 0o600); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, &os.PathError{Op: "mkfifo", Path: logFIFO, Err: err}
	}
	// Each is a reader and a writer, so that neither side sees the other's end.
	ours, oursErr := os.OpenFile(logFIFO, os.O_RDWR, 0)
	theirs, theirsErr := os.OpenFile(logFIFO, os.O_RDWR, 0)
	if err := errors.Join(oursErr, theirsErr); err != nil {
		return nil, err
	}
	go func() { _, _ = io.Copy(os.Stderr, ours) }()
	return &shims{runtime: runtime, singleID: singleid.Applies(ids), log: theirs, pods: map[string]*pod{}}, nil
}

func newPod(id string) *pod { return &pod{id: id, Client: shim.Client(filepath.Join(socketsDir, id))} }

// recover returns the containers of each shim that answers, and stops the shims that have none.
func (s *shims) recover(ctx context.Context) (map[*pod][]shim.Created, error) {
	sockets, err := os.ReadDir(socketsDir)
	found := map[*pod][]shim.Created{}
	var asking sync.WaitGroup
	for _, socket := range sockets {
		asking.Go(func() {
			p := newPod(socket.Name())
			ask, cancel := context.WithTimeout(ctx, shimTimeout)
			defer cancel()
			containers, err := p.List(ask)
			if err != nil {
				log.G(ctx).WithError(err).WithField("id", p.id).Warn("find a pod's containers")
			}
			if p.containers = len(containers); p.containers == 0 {
				p.stop(ctx)
				return
			}
			s.mu.Lock()
			defer s.mu.Unlock()
			s.pods[p.id], found[p] = p, containers
		})
	}
	asking.Wait()
	return found, err
}

// acquire returns a pod's shim, which runs until each caller has released it.
func (s *shims) acquire(id string) (*pod, error) {
	if err := identifiers.Validate(id); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.pods[id]
	if p == nil {
		p = newPod(id)
		if err := s.start(p); err != nil {
			return nil, fmt.Errorf("start the pod's shim: %w", err)
		}
		s.pods[id] = p
	}
	p.containers++
	return p, nil
}

// start listens for the shim, so that it can be called at once.
func (s *shims) start(p *pod) error {
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: string(p.Client)})
	if err != nil {
		return err
	}
	defer l.Close()
	socket, err := l.File()
	if err != nil {
		return err
	}
	defer socket.Close()
	p.process = shim.Command(s.runtime, p.id, socket, s.singleID)
	p.process.Stderr = s.log
	if err := p.process.Start(); err != nil {
		return err
	} else if err := upstreamshim.AdjustOOMScore(p.process.Process.Pid); err != nil {
		return errors.Join(err, p.process.Process.Kill(), p.process.Wait())
	}
	l.SetUnlinkOnClose(false)
	return nil
}

func (s *shims) release(ctx context.Context, p *pod) {
	s.mu.Lock()
	p.containers--
	last := p.containers == 0
	if last {
		delete(s.pods, p.id)
	}
	s.mu.Unlock()
	if last {
		p.stop(ctx)
	}
}

// stop removes the socket last, so that the next containerd finds a shim that this one could not stop.
func (p *pod) stop(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), shimTimeout)
	defer cancel()
	if err := p.Shutdown(ctx); err != nil && !shimIsGone(err) {
		log.G(ctx).WithError(err).WithField("id", p.id).Warn("stop a pod's shim")
		if p.process == nil {
			return
		}
	}
	// A wait takes a thread, so it begins only now.
	if p.process != nil {
		_, _ = p.process.Process.Kill(), p.process.Wait()
	}
	_ = os.Remove(string(p.Client)) // The next containerd tries again.
}
