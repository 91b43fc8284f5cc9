package podusers

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"kelp/internal/layout"
	"kelp/internal/runtime/gvisor"
	"kelp/internal/runtime/idpool"
	"kelp/internal/runtime/owners"
	"kelp/internal/runtime/spec"
)

// followSandbox gives p the block that gVisor's annotation gave its sandbox, if
// any, so that its image and volumes get the right owners. Such a block lasts
// only as long as the sandbox, so the pod's files may still be an earlier one's.
func (m *Manager) followSandbox(ctx context.Context, p *pod) (err error) {
	m.ledgerMu.Lock()
	p.block, err = gvisor.BlockOf(ctx, m.ledger, p.sandbox)
	m.ledgerMu.Unlock()
	if err != nil {
		return err
	}
	p.annotated = p.block.Size > 0

	var last idpool.Block
	path := filepath.Join(p.dir, "sandbox-ids")
	if err := read(path, &last); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if last == p.block {
		return nil
	}
	if last.Size > 0 {
		own := []string{p.dir + "/etc-hosts"}
		for _, dir := range volumeDirs(p.dir) {
			if kind := kindOf(dir); kind == scratch || kind == rewritten {
				own = append(own, dir)
			}
		}
		for _, path := range own {
			if err := owners.Unshift(path, last); err != nil && !errors.Is(err, os.ErrNotExist) {
				return err
			}
		}
	}
	return write(path, p.block)
}

// podDirOf returns the kubelet's folder for the pod that holds a lease. A
// sandbox's lease is anchored at its bundle, and a pod's in that folder.
func podDirOf(lease idpool.Lease) string {
	if s, err := spec.Read(lease.Anchor); err == nil {
		return filepath.Join(layout.KubeletRoot, "pods", s.Annotations["io.kubernetes.cri.sandbox-uid"])
	}
	return filepath.Dir(lease.Anchor)
}
