package idblock

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"kelp/internal/contract/config"
)

func granted(ranges ...uint32) Node {
	lines := append([]uint32{1}, ranges...)
	return Node{lines, lines}
}

func TestNew(t *testing.T) {
	for name, c := range map[string]struct {
		node  Node
		cfg   config.UserNamespaces
		count int
		first uint32
	}{
		"no grant":           {node: granted()},
		"the usual grant":    {granted(65536), config.UserNamespaces{}, 25, 12288},
		"full blocks, asked": {granted(65536), config.UserNamespaces{IDsPerPod: 65536}, 0, 0},
		"twice that":         {granted(131072), config.UserNamespaces{}, 1, 65536},
		"in two ranges":      {granted(65536, 65536), config.UserNamespaces{}, 1, 65537},
		"small blocks":       {granted(65536), config.UserNamespaces{IDsPerPod: 1024}, 51, 12288},
		"small, large grant": {granted(131072), config.UserNamespaces{IDsPerPod: 1024}, 64, 65536},
		"large blocks":       {granted(1 << 20), config.UserNamespaces{IDsPerPod: 1 << 18}, 3, 1 << 18},
		"a chosen range":     {granted(1 << 20), config.UserNamespaces{FirstID: 200000, MaxBlocks: 2}, 2, 200000},
		"every ID":           {granted(math.MaxUint32 - 1), config.UserNamespaces{}, 65534, 65536},
	} {
		if pool := New(c.node, c.cfg); len(pool) != c.count || (c.count > 0 && pool[0].UID != c.first) {
			t.Errorf("%s: got %d blocks, from %v; want %d from %d", name, len(pool), pool[:min(1, len(pool))], c.count, c.first)
		}
	}
}

func TestBlocksOfAnyPoolAreUsableAndApart(t *testing.T) {
	blocks := 0
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		lines := func() []uint32 {
			all := []uint32{1}
			for range random.IntN(5) {
				all = append(all, 1+random.Uint32N(1<<(10+random.IntN(12))))
			}
			return all
		}
		node := Node{lines(), lines()}
		cfg := config.UserNamespaces{IDsPerPod: 128 + random.Uint32N(1<<(8+random.IntN(10))), MaxBlocks: 100}
		pool := New(node, cfg)
		blocks += len(pool)
		for i, b := range pool {
			reserved := []Block{{Size: b.Size}, {UID: Nobody, GID: Nobody, Size: 1}}
			if !node.Holds(b) || slices.ContainsFunc(slices.Concat(reserved, pool[:i]), b.Overlaps) {
				t.Fatalf("seed %d: block %v of %v in %v", seed, b, pool, node)
			}
			for _, id := range []uint32{0, b.Size - 2, Nobody} {
				outside, ok := b.UIDs().ToNode(id)
				if back, _ := b.UIDs().ToPod(outside); !ok || back != id || outside-b.UID >= b.Size {
					t.Fatalf("seed %d: block %v maps %d to %d, and that to %d", seed, b, id, outside, back)
				}
			}
		}
	}
	if blocks < 1000 {
		t.Errorf("only %d blocks were tried", blocks)
	}
}

func TestFixed(t *testing.T) {
	pool, err := Fixed(Block{UID: 100000, GID: 200000, Size: 65536}, 1000)
	if err != nil || pool[999] != (Block{UID: 100000 + 999*65536, GID: 200000 + 999*65536, Size: 65536}) {
		t.Errorf("got %d blocks, %v", len(pool), err)
	}
	if _, err := Fixed(Block{UID: 1, GID: math.MaxUint32 - 65536, Size: 65536}, 2); err == nil || !strings.Contains(err.Error(), "overflow") {
		t.Errorf("past the last ID: %v", err)
	}
}
