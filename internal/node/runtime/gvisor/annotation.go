package gvisor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"kelp/internal/contract/config"
	"kelp/internal/contract/idblock"
	"kelp/internal/node/runtime/idledger"
	"kelp/internal/node/runtime/podinfo"
	"kelp/internal/node/runtime/spec"
)

// slotAnnotation records in a sandbox's spec which slot it got.
const slotAnnotation = config.UserNamespaceAnnotation + "-slot"

// ownerOf is the name of a sandbox in the ledger.
func ownerOf(sandbox string) string { return "gvisor/" + sandbox }

// slots hands out the IDs that the annotation asks for. They come from the
// ledger of pods with hostUsers: false, so the two kinds never overlap.
type slots struct {
	config  config.AnnotationPool
	node    idblock.Node
	moreIDs string
	ledger  idledger.Ledger
}

// wanted reports whether s is a sandbox that is to get a slot. A user namespace
// or mappings from the caller win.
func (p slots) wanted(s *specs.Spec) bool {
	return p.config.Enabled && spec.IsSandbox(s) && s.Annotations[config.UserNamespaceAnnotation] == "true" &&
		spec.Namespace(s, specs.UserNamespace) == nil && len(s.Linux.UIDMappings)+len(s.Linux.GIDMappings) == 0
}

func (p slots) pool() (idblock.Pool, error) {
	if p.config.UIDBase == 0 {
		return idblock.New(p.node, config.UserNamespaces{IDsPerPod: p.config.RangeSize, MaxBlocks: p.config.Slots()}), nil
	}
	return idblock.Fixed(idblock.Block{UID: p.config.UIDBase, GID: p.config.GIDBase, Size: p.config.Size()}, int(p.config.Slots()))
}

// SlotSize returns the number of IDs in each slot of a node.
func SlotSize(node idblock.Node, c config.AnnotationPool) uint32 {
	return idblock.BlockSize(node, config.UserNamespaces{IDsPerPod: c.RangeSize, FirstID: c.UIDBase})
}

// inject gives the sandbox a slot for as long as its bundle exists, and writes
// the user namespace into s.
func (p slots) inject(ctx context.Context, s *specs.Spec, sandbox, bundle string) error {
	pool, err := p.pool()
	if err != nil {
		return err
	}
	info, err := podinfo.Read(podinfo.Dir(s.Annotations[podUID]))
	if err != nil {
		return err
	}
	lease, err := p.ledger.Acquire(ctx, pool, ownerOf(sandbox), bundle, info.Needs())
	if errors.Is(err, idledger.ErrExhausted) {
		return p.exhausted(len(pool))
	} else if errors.Is(err, idledger.ErrTooManyIDs) {
		return fmt.Errorf("%w; raise gvisor.userNamespaceAnnotation.rangeSize in kelp's config", err)
	} else if err != nil {
		return err
	}
	switch {
	case lease.Slot >= len(pool):
		err = fmt.Errorf("slot %d is out of range: the pool has %d", lease.Slot, len(pool))
	case !p.node.Holds(lease.Block):
		err = fmt.Errorf("slot %d is out of range: it has %d IDs from UID %d and GID %d, and the node has only %d; "+
			"lower uidBase and gidBase in gvisor.userNamespaceAnnotation, leave them out, or %s", lease.Slot, lease.Size, lease.UID, lease.GID, p.node.Size(), p.moreIDs)
	}
	if err != nil {
		return errors.Join(err, p.ledger.Release(ctx, lease.Owner))
	}
	s.Linux.Namespaces = append(s.Linux.Namespaces, specs.LinuxNamespace{Type: specs.UserNamespace})
	s.Linux.UIDMappings, s.Linux.GIDMappings = lease.UIDs(), lease.GIDs()
	s.Annotations[slotAnnotation] = strconv.Itoa(lease.Slot)
	return nil
}

func (p slots) exhausted(size int) error {
	cause := fmt.Sprintf("the pool is exhausted: all %d slots of %d IDs are in use, and the pod starts when one is free", size, SlotSize(p.node, p.config))
	if size == 0 {
		cause = fmt.Sprintf("the user's %d subordinate IDs leave no room for a slot of %d", p.node.Size()-1, SlotSize(p.node, p.config))
	}
	if size == int(p.config.Slots()) {
		return fmt.Errorf("%s. For more, raise gvisor.userNamespaceAnnotation.poolSize in kelp's config", cause)
	}
	return fmt.Errorf("%s. For more, %s; or set a smaller gvisor.userNamespaceAnnotation.rangeSize in kelp's config", cause, p.moreIDs)
}

// BlockOf returns the IDs that the annotation gave a sandbox, or a zero block.
func BlockOf(ctx context.Context, ledger idledger.Ledger, sandbox string) (idblock.Block, error) {
	leases, err := ledger.Sweep(ctx)
	if i := slices.IndexFunc(leases, func(l idblock.Lease) bool { return l.Owner == ownerOf(sandbox) }); i >= 0 {
		return leases[i].Block, nil
	}
	return idblock.Block{}, err
}
