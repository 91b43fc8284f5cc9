// Package podusers gives each pod with hostUsers: false a block of the node's
// IDs, and volumes that belong to it. It runs in containerd, between the
// kubelet and CRI.
//
// The kubelet draws its blocks from all 2³² IDs, most of which a rootless node
// lacks, and wants room for one for every pod. So its choice is taken only as
// the wish for a user namespace, and replaced. No other caller gets one: nothing
// would say when its IDs are free again, and files can be shifted only into IDs
// other than those that they stand for.
package podusers

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/containerd/log"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kelp/internal/contract/config"
	"kelp/internal/contract/idblock"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/runtime/gvisor"
	"kelp/internal/node/runtime/idledger"
	"kelp/internal/node/runtime/podinfo"
)

// sweepPeriod is how long a block may still show as used after its pod has
// gone. A pod that needs it does not wait for that.
const sweepPeriod = 10 * time.Second

// Manager holds what is common to a node's pods with user namespaces.
type Manager struct {
	node   *plan.Node
	ids    idblock.Node
	pool   idblock.Pool
	ledger idledger.Ledger
	// ledgerMu spares this process's own callers the polling of the ledger's lock.
	ledgerMu sync.Mutex
	kernel   *kernel
	claims   *claims
	images   snapshotter
	updates  updates
}

// New returns the manager of the node that this process runs in.
func New(n *plan.Node) (*Manager, error) {
	ids, err := idledger.ThisNode()
	if err != nil {
		return nil, err
	}
	return &Manager{
		node: n, ids: ids, pool: idblock.New(ids, n.Config.UserNamespaces), ledger: nodefs.IDs,
		kernel: newKernel(n),
		claims: &claims{records: claimRecords, users: nodefs.Run + "/claims"},
	}, nil
}

// Run frees the blocks of pods that are gone, and keeps up with the kubelet's
// changes to the volumes of the others, until ctx ends.
func (m *Manager) Run(ctx context.Context) {
	defer m.updates.close()
	for _, lease := range m.sweep(ctx) {
		m.updates.resume(ctx, podDirOf(lease), lease.Block)
	}
	m.claims.forgetDeleted()
	// The kubelet lets go of a pod's IDs without a call to CRI.
	for tick := time.Tick(sweepPeriod); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick:
			m.sweep(ctx)
			m.claims.forgetUsers()
		}
	}
}

func (m *Manager) sweep(ctx context.Context) []idblock.Lease {
	if _, err := os.Stat(filepath.Join(nodefs.IDs, idblock.LeasesFile)); err != nil {
		return nil
	}
	m.ledgerMu.Lock()
	defer m.ledgerMu.Unlock()
	leases, err := m.ledger.Sweep(ctx)
	if err != nil && ctx.Err() == nil {
		log.G(ctx).WithError(err).Warn("free the IDs of deleted pods")
	}
	return leases
}

// pod is the pod that a call to CRI is about.
type pod struct {
	// name is NAMESPACE/NAME, and dir its folder in the kubelet's.
	name, dir string
	sandbox   string
	// block is zero for a pod that has the node's IDs.
	block idblock.Block
	// annotated says that block is its gVisor sandbox's, of which CRI knows nothing.
	annotated bool
	// mapsMounts says that the pod's runtime can make ID-mapped mounts.
	mapsMounts bool
	// netnsMade is set once the pod's network namespace is its final one.
	netnsMade bool
	// ephemeral is about the container, and runsOnce the pod's restart policy.
	ephemeral, runsOnce bool
	// lacks are the IDs that the container needs and block does not map.
	lacks []uint32
}

type podKey struct{}

func podIn(ctx context.Context) *pod {
	p, _ := ctx.Value(podKey{}).(*pod)
	return p
}

// Intercept is a gRPC interceptor that rewrites the kubelet's calls to CRI.
func (m *Manager) Intercept(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	var p *pod
	var err error
	switch req := req.(type) {
	case *cri.RunPodSandboxRequest:
		p = podOf(req.GetConfig())
		err = m.admit(ctx, info, p, req)
	case *cri.CreateContainerRequest:
		p = podOf(req.GetSandboxConfig())
		err = m.prepare(ctx, info.Server.(cri.RuntimeServiceServer), p, req)
	default:
		return next(ctx, req)
	}
	if err == nil {
		if answer, err := next(context.WithValue(ctx, podKey{}, p), req); len(p.lacks) == 0 {
			return answer, err
		}
	}
	if len(p.lacks) > 0 {
		err = remake(ctx, info.Server.(cri.RuntimeServiceServer), p)
	}
	return nil, status.Error(codes.FailedPrecondition, err.Error())
}

func podOf(config *cri.PodSandboxConfig) *pod {
	meta := config.GetMetadata()
	return &pod{name: meta.GetNamespace() + "/" + meta.GetName(), dir: podinfo.Dir(meta.GetUid())}
}

// admit gives a new sandbox its block, if it asks for one. One with gVisor's
// annotation gets it from the shim.
func (m *Manager) admit(ctx context.Context, server *grpc.UnaryServerInfo, p *pod, req *cri.RunPodSandboxRequest) error {
	sandbox, size := req.GetConfig(), uint32(config.DefaultIDsPerPod)
	if Wanted(sandbox) && len(m.pool) > 0 {
		size = m.pool[0].Size
	} else if req.GetRuntimeHandler() == config.GVisorHandler && sandbox.GetAnnotations()[config.UserNamespaceAnnotation] == "true" {
		size = gvisor.SlotSize(m.ids, m.node.Config.GVisor.UserNamespaceAnnotation)
	}
	if (idblock.Block{Size: size}).Small() {
		if err := m.noteImages(ctx, server.Server.(cri.ImageServiceServer), p.dir); err != nil {
			return err
		}
	}
	if !Wanted(sandbox) {
		return nil
	}
	info, err := podinfo.Read(p.dir)
	if err != nil {
		return err
	}
	return m.lease(ctx, p, sandbox, info.Needs())
}

// lease gives p its block, and writes that into sandbox.
func (m *Manager) lease(ctx context.Context, p *pod, sandbox *cri.PodSandboxConfig, needs idledger.Needs) error {
	userns := usernsOf(sandbox)
	if err := checkMappings(userns); err != nil {
		return err
	}
	m.ledgerMu.Lock()
	defer m.ledgerMu.Unlock()
	// The kubelet keeps this file for exactly as long as it holds the pod's IDs.
	lease, err := m.ledger.Acquire(ctx, m.pool, "pod/"+sandbox.GetMetadata().GetUid(), filepath.Join(p.dir, "userns"), needs)
	switch {
	case errors.Is(err, idledger.ErrExhausted):
		return noRoom(m.node, m.ids, len(m.pool))
	case errors.Is(err, idledger.ErrTooManyIDs):
		return fmt.Errorf("hostUsers: false: %w. Raise userNamespaces.idsPerPod in kelp's config; or for full blocks, %s", err, m.node.MoreIDs)
	case errors.Is(err, idledger.ErrGone):
		return fmt.Errorf("the kubelet holds no user namespace for the pod %s; kelp gives one only to the kubelet's pods, and picks its IDs itself", p.name)
	case err != nil:
		return err
	}
	p.block = lease.Block
	userns.Uids, userns.Gids = mappings(p.block)
	return nil
}

// prepare readies a container's mounts, and writes the pod's block into req.
func (m *Manager) prepare(ctx context.Context, runtime cri.RuntimeServiceServer, p *pod, req *cri.CreateContainerRequest) error {
	p.sandbox = req.GetPodSandboxId()
	_, annotated := req.GetSandboxConfig().GetAnnotations()[config.UserNamespaceAnnotation]
	if wanted := Wanted(req.GetSandboxConfig()); wanted || annotated {
		sandbox, err := runtime.PodSandboxStatus(ctx, &cri.PodSandboxStatusRequest{PodSandboxId: p.sandbox})
		if err != nil {
			return err
		} else if sandbox.GetStatus().GetState() != cri.PodSandboxState_SANDBOX_READY {
			// A container that was made here would count as a run of the pod.
			return errors.New("the pod's sandbox has ended, and the container waits for the next")
		}
		if wanted {
			handler := sandbox.GetStatus().GetRuntimeHandler()
			p.mapsMounts = handler == "" || handler == "runc"
			err = m.lease(ctx, p, req.GetSandboxConfig(), idledger.Needs{})
		} else {
			err = m.followSandbox(ctx, p)
		}
		if err != nil {
			return err
		}
		if err := p.takeOver(req.GetConfig()); err != nil {
			return err
		}
	}
	running := func(sandbox string) bool { return isRunning(ctx, runtime, sandbox) }
	return m.prepareMounts(ctx, p, req.GetConfig().GetMounts(), running)
}

// takeOver fits a container's config, and the pod's own files, to the pod's block.
func (p *pod) takeOver(container *cri.ContainerConfig) error {
	if userns := container.GetLinux().GetSecurityContext().GetNamespaceOptions().GetUsernsOptions(); userns != nil && p.block.Size > 0 && !p.annotated {
		if err := checkMappings(userns); err != nil {
			return err
		}
		userns.Uids, userns.Gids = mappings(p.block)
	}
	if p.block.Low > 0 {
		info, err := podinfo.Read(p.dir)
		if err != nil {
			return err
		}
		p.runsOnce, p.ephemeral = info.RunsOnce, !slices.Contains(info.Containers, container.GetMetadata().GetName())
	}
	return p.leaveLastBlock()
}

// isRunning reports whether a pod may have processes. In doubt it has.
func isRunning(ctx context.Context, runtime cri.RuntimeServiceServer, sandbox string) bool {
	ready, err := runtime.ListPodSandbox(ctx, &cri.ListPodSandboxRequest{Filter: &cri.PodSandboxFilter{
		Id: sandbox, State: &cri.PodSandboxStateValue{State: cri.PodSandboxState_SANDBOX_READY},
	}})
	if err != nil || len(ready.Items) > 0 {
		return true
	}
	running, err := runtime.ListContainers(ctx, &cri.ListContainersRequest{Filter: &cri.ContainerFilter{
		PodSandboxId: sandbox, State: &cri.ContainerStateValue{State: cri.ContainerState_CONTAINER_RUNNING},
	}})
	return err != nil || len(running.Containers) > 0
}

// noRoom says why a pod gets no block, and what would give it one.
func noRoom(n *plan.Node, ids idblock.Node, blocks int) error {
	cfg := n.Config.UserNamespaces
	size := idblock.BlockSize(ids, cfg)
	cause := fmt.Sprintf("all %d blocks of %d IDs are in use; the pod starts when one is free", blocks, size)
	if blocks == 0 {
		cause = fmt.Sprintf("the user's %d subordinate IDs leave no room for a block of %d from ID %d up", ids.Size()-1, size, idblock.FirstID(ids, cfg))
	}
	remedy := n.MoreIDs + ", then run kelp down and kelp up"
	switch {
	case blocks > 0 && blocks == int(cfg.MaxBlocks):
		remedy = "raise userNamespaces.maxBlocks in kelp's config"
	case ids.Size() >= config.DefaultIDsPerPod:
		remedy += "; or set a smaller userNamespaces.idsPerPod in kelp's config, such as " + fmt.Sprint(min(size/2, 2048))
	}
	return fmt.Errorf("hostUsers: false: %s. For more, %s", cause, remedy)
}
