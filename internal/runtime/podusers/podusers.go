// Package podusers gives each pod with hostUsers: false a block of the node's
// IDs, and volumes that belong to it. It runs in containerd, between the
// kubelet and CRI.
//
// The kubelet draws its blocks from all 2³² IDs, most of which a rootless node
// lacks, and wants room for one for every pod. So its choice is taken only as
// the wish for a user namespace, and replaced. No other caller gets one: nothing
// would say when its IDs are free again, and files can be shifted only into IDs
// above those that they stand for.
package podusers

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/containerd/log"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kelp/internal/config"
	"kelp/internal/layout"
	"kelp/internal/plan"
	"kelp/internal/runtime/idpool"
)

// sweepPeriod is how long a block may still show as used after its pod has
// gone. A pod that needs it does not wait for that.
const sweepPeriod = 10 * time.Second

// Manager holds what is common to a node's pods with user namespaces.
type Manager struct {
	node   *plan.Node
	ids    idpool.Node
	pool   idpool.Pool
	ledger idpool.Ledger
	// ledgerMu spares this process's own callers the polling of the ledger's lock.
	ledgerMu sync.Mutex
	kernel   *kernel
	claims   *claims
	updates  updates
}

// New returns the manager of the node that this process runs in.
func New(n *plan.Node) (*Manager, error) {
	ids, err := idpool.ThisNode()
	if err != nil {
		return nil, err
	}
	return &Manager{
		node: n, ids: ids, pool: idpool.New(ids, n.Config.UserNamespaces), ledger: layout.IDs,
		kernel: newKernel(n),
		claims: &claims{records: claimRecords, users: layout.Run + "/claims"},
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

func (m *Manager) sweep(ctx context.Context) []idpool.Lease {
	if _, err := os.Stat(filepath.Join(layout.IDs, idpool.LeasesFile)); err != nil {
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
	block idpool.Block
	// annotated says that block is its gVisor sandbox's, of which CRI knows nothing.
	annotated bool
	// mapsMounts says that the pod's runtime can make ID-mapped mounts.
	mapsMounts bool
	// netnsMade is set once the pod's network namespace is its final one.
	netnsMade bool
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
		p, err = m.admit(ctx, req.GetConfig())
	case *cri.CreateContainerRequest:
		p, err = m.prepare(ctx, info.Server.(cri.RuntimeServiceServer), req)
	default:
		return next(ctx, req)
	}
	if err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	return next(context.WithValue(ctx, podKey{}, p), req)
}

// admit gives the pod its block, if it asks for one, and writes that into config.
func (m *Manager) admit(ctx context.Context, config *cri.PodSandboxConfig) (*pod, error) {
	meta := config.GetMetadata()
	p := &pod{name: meta.GetNamespace() + "/" + meta.GetName(), dir: filepath.Join(layout.KubeletRoot, "pods", meta.GetUid())}
	if !Wanted(config) {
		return p, nil
	}
	userns := usernsOf(config)
	if err := checkMappings(userns); err != nil {
		return nil, err
	}
	m.ledgerMu.Lock()
	defer m.ledgerMu.Unlock()
	// The kubelet keeps this file for exactly as long as it holds the pod's IDs.
	lease, err := m.ledger.Acquire(ctx, m.pool, "pod/"+meta.GetUid(), filepath.Join(p.dir, "userns"))
	switch {
	case errors.Is(err, idpool.ErrExhausted):
		return nil, noRoom(m.node, m.ids, len(m.pool))
	case errors.Is(err, idpool.ErrGone):
		return nil, fmt.Errorf("the kubelet holds no user namespace for the pod %s; kelp gives one only to the kubelet's pods, and picks its IDs itself", p.name)
	case err != nil:
		return nil, err
	}
	p.block = lease.Block
	userns.Uids, userns.Gids = mappings(p.block)
	return p, nil
}

// prepare readies a container's mounts, and writes the pod's block into req.
func (m *Manager) prepare(ctx context.Context, runtime cri.RuntimeServiceServer, req *cri.CreateContainerRequest) (*pod, error) {
	p, err := m.admit(ctx, req.GetSandboxConfig())
	if err != nil {
		return nil, err
	}
	p.sandbox = req.GetPodSandboxId()
	if p.block.Size > 0 {
		if userns := req.GetConfig().GetLinux().GetSecurityContext().GetNamespaceOptions().GetUsernsOptions(); userns != nil {
			if err := checkMappings(userns); err != nil {
				return nil, err
			}
			userns.Uids, userns.Gids = mappings(p.block)
		}
		sandbox, err := runtime.PodSandboxStatus(ctx, &cri.PodSandboxStatusRequest{PodSandboxId: p.sandbox})
		if err != nil {
			return nil, err
		}
		handler := sandbox.GetStatus().GetRuntimeHandler()
		p.mapsMounts = handler == "" || handler == "runc"
	} else if _, set := req.GetSandboxConfig().GetAnnotations()[config.UserNamespaceAnnotation]; set {
		if err := m.followSandbox(ctx, p); err != nil {
			return nil, err
		}
	}
	running := func(sandbox string) bool { return isRunning(ctx, runtime, sandbox) }
	return p, m.prepareMounts(ctx, p, req.GetConfig().GetMounts(), running)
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
func noRoom(n *plan.Node, ids idpool.Node, blocks int) error {
	cfg := n.Config.UserNamespaces
	cause := fmt.Sprintf("all %d blocks of %d IDs are in use; the pod starts when one is free", blocks, cfg.Size())
	if blocks == 0 {
		cause = fmt.Sprintf("the user's %d subordinate IDs leave no room for a block of %d from ID %d up", ids.Size()-1, cfg.Size(), idpool.FirstID(ids, cfg))
	}
	remedy := "ask the admin to add the line " + n.MoreIDs + " to /etc/subuid and /etc/subgid, then run kelp down and kelp up"
	switch {
	case blocks > 0 && blocks == int(cfg.MaxBlocks):
		remedy = "raise userNamespaces.maxBlocks in kelp's config"
	case ids.Size() >= config.DefaultIDsPerPod:
		remedy += "; or set a smaller userNamespaces.idsPerPod in kelp's config, such as " + fmt.Sprint(min(cfg.Size()/2, 2048))
	}
	return fmt.Errorf("hostUsers: false: %s. For more, %s", cause, remedy)
}
