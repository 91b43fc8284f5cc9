package cluster

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strings"

	"kelp/internal/config"
	"kelp/internal/host"
	"kelp/internal/layout"
	"kelp/internal/runtime/idpool"
	"kelp/internal/state"
	"kelp/internal/untrusted"
	"kelp/internal/userns"
)

// IDBlocks counts the blocks of IDs for pods with user namespaces.
type IDBlocks struct {
	Size uint32 `json:"size"`
	Used int    `json:"used"`
	Free int    `json:"free"`
}

func (b IDBlocks) String() string {
	return fmt.Sprintf("%d used, %d free, of %d IDs each", b.Used, b.Free, b.Size)
}

func countBlocks(c state.Cluster, ids userns.IDs, cfg config.UserNamespaces) (*IDBlocks, error) {
	leases, err := readLeases(c)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("the blocks of IDs in use are unknown: %s", untrusted.Text(err.Error()))
	}
	// A gVisor slot may cover several blocks, or lie outside them all.
	pool := host.Pool(ids, cfg)
	free := pool.Free(leases)
	return &IDBlocks{Size: cfg.Size(), Used: len(pool) - free, Free: free}, nil
}

func readLeases(c state.Cluster) ([]idpool.Lease, error) {
	data, err := os.OpenRoot(c.Node().Data())
	if err != nil {
		return nil, err
	}
	defer data.Close()
	// That is room for some 4000 leases.
	text, err := untrusted.ReadFile(data, path.Join(strings.TrimPrefix(layout.IDs, layout.Var+"/"), idpool.LeasesFile), 1<<20)
	if err != nil {
		return nil, err
	}
	return idpool.Parse(text)
}
