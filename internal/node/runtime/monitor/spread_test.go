package monitor

import (
	"math/rand/v2"
	"slices"
	"testing"

	"kelp/internal/node/runtime/limits"
)

// run plays a beat of a kernel that shares each core evenly among the tenants with work for it.
// hogs says which tenants keep all their cores busy. It returns each core's load and number of hogs.
func run(tenants []*tenant, hogs []bool, foreign map[int]int) (busy map[int]float64, count map[int]int) {
	busy, count = map[int]float64{}, map[int]int{}
	for cpu, n := range foreign {
		busy[cpu], count[cpu] = 1, n
	}
	for i, t := range tenants {
		for _, cpu := range t.cpus {
			if hogs[i] {
				busy[cpu], count[cpu] = 1, count[cpu]+1
			}
		}
	}
	for i, t := range tenants {
		t.use = 0
		for _, cpu := range t.cpus {
			if hogs[i] {
				t.use += 1 / float64(count[cpu])
			}
		}
	}
	return busy, count
}

func always() bool { return true }

func TestBusyContainersSpreadEvenlyAndThenStay(t *testing.T) {
	for seed := range uint64(500) {
		random := rand.New(rand.NewPCG(seed, 0))
		var all limits.CPUs
		for cpu := range 2 + random.IntN(15) {
			all = append(all, 2*cpu)
		}
		var tenants []*tenant
		var hogs []bool
		var sizes []int
		for range 1 + random.IntN(24) {
			sizes = append(sizes, 1+random.IntN(min(4, len(all)-1)))
			tenants = append(tenants, &tenant{cpus: choose(all, nil, nil, sizes[len(sizes)-1], random.Shuffle)})
			hogs = append(hogs, random.IntN(2) == 0)
		}
		for range 3 {
			busy, _ := run(tenants, hogs, nil)
			spread(all, busy, tenants, always)
		}
		busy, count := run(tenants, hogs, nil)
		var counts []int
		for _, cpu := range all {
			counts = append(counts, count[cpu])
		}
		if slices.Max(counts)-slices.Min(counts) > 1 {
			t.Fatalf("seed %d: the cores have %v busy containers", seed, counts)
		}
		spread(all, busy, tenants, func() bool {
			t.Fatalf("seed %d: a container moves among cores with %v", seed, counts)
			return false
		})
		for i, tenant := range tenants {
			if got := slices.Compact(slices.Clone(tenant.cpus)); len(got) != sizes[i] || !slices.IsSorted(got) {
				t.Fatalf("seed %d: a container of %d cores has %v", seed, sizes[i], tenant.cpus)
			}
		}
	}
}

func TestAContainerLeavesACoreThatAnotherNodeKeepsBusy(t *testing.T) {
	tenants := []*tenant{{cpus: limits.CPUs{0}}}
	busy, _ := run(tenants, []bool{true}, map[int]int{0: 1, 1: 1})
	if spread(limits.CPUs{0, 1, 2}, busy, tenants, always); !slices.Equal(tenants[0].cpus, limits.CPUs{2}) {
		t.Errorf("it is on %v, want the idle core", tenants[0].cpus)
	}
}

func TestOneThreadOnSeveralCoresStays(t *testing.T) {
	tenants := []*tenant{{cpus: limits.CPUs{0, 1}, use: 1}}
	if spread(limits.CPUs{0, 1, 2, 3}, map[int]float64{0: 1}, tenants, always); !slices.Equal(tenants[0].cpus, limits.CPUs{0, 1}) {
		t.Errorf("it has moved to %v", tenants[0].cpus)
	}
}

func TestAResizeKeepsCoresAndAddsTheLeastUsed(t *testing.T) {
	all, others := limits.CPUs{0, 1, 2, 3}, []*tenant{{limits.CPUs{0, 3}, 2}, {limits.CPUs{1}, 0}}
	for count, want := range map[int]limits.CPUs{1: {3}, 2: {2, 3}, 3: {1, 2, 3}} {
		if got := choose(all, others, limits.CPUs{3}, count, rand.Shuffle); !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	}
}
