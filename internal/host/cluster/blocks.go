package cluster

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strings"

	"kelp/internal/contract/config"
	"kelp/internal/contract/idblock"
	"kelp/internal/contract/nodefs"
	"kelp/internal/host/probe"
	"kelp/internal/host/sandbox/userns"
	"kelp/internal/host/state"
	"kelp/internal/sys/untrusted"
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
	pool := probe.Pool(ids, cfg)
	free := pool.Free(leases)
	size := cfg.Size()
	if len(pool) > 0 {
		size = pool[0].Size
	}
	return &IDBlocks{Size: size, Used: len(pool) - free, Free: free}, nil
}

func readLeases(c state.Cluster) ([]idblock.Lease, error) {
	data, err := os.OpenRoot(c.Node().Data())
	if err != nil {
		return nil, err
	}
	defer data.Close()
	// That is room for some 4000 leases.
	text, err := untrusted.ReadFile(data, path.Join(strings.TrimPrefix(nodefs.IDs, nodefs.Var+"/"), idblock.LeasesFile), 1<<20)
	if err != nil {
		return nil, err
	}
	return idblock.Parse(text)
}
