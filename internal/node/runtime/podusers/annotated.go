package podusers

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"kelp/internal/contract/idblock"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/owners"
	"kelp/internal/node/runtime/gvisor"
	"kelp/internal/node/runtime/spec"
	"kelp/internal/sys/sparefile"
)

// lastBlock is the file in a pod's folder with the block of its latest container.
const lastBlock = "sandbox-ids"

// followSandbox gives p the block that gVisor's annotation gave its sandbox, if
// any, so that its image and volumes get the right owners.
func (m *Manager) followSandbox(ctx context.Context, p *pod) (err error) {
	m.ledgerMu.Lock()
	p.block, err = gvisor.BlockOf(ctx, m.ledger, p.sandbox)
	m.ledgerMu.Unlock()
	p.annotated = p.block.Size > 0
	return err
}

// leaveLastBlock gives the pod's own files their plain owners back if its last
// sandbox had another block. The annotation's lasts only as long as the sandbox,
// and a small one may have been replaced for the IDs that it lacked.
func (p *pod) leaveLastBlock() error {
	var last idblock.Block
	path := filepath.Join(p.dir, lastBlock)
	if err := sparefile.Read(path, &last); err != nil && !errors.Is(err, os.ErrNotExist) {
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
	return sparefile.Write(path, p.block)
}

// podDirOf returns the kubelet's folder for the pod that holds a lease. A
// sandbox's lease is anchored at its bundle, and a pod's in that folder.
func podDirOf(lease idblock.Lease) string {
	if s, err := spec.Read(lease.Anchor); err == nil {
		return filepath.Join(nodefs.KubeletRoot, "pods", s.Annotations["io.kubernetes.cri.sandbox-uid"])
	}
	return filepath.Dir(lease.Anchor)
}
