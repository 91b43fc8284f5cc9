package monitor

import (
	"cmp"
	"slices"

	"kelp/internal/node/runtime/limits"
)

// Loads are in cores' worth of work.
const (
	// active is the least that a container uses which may be waiting for more.
	active = 0.02
	// full is the load of a core on which programs wait for each other.
	full = 0.85
	// gain is the least by which another core must be better to be worth a move.
	gain = 0.1
	// foreignWeight discounts the work that is not of confined containers. The kernel
	// can move most of that out of the way by itself.
	foreignWeight = 0.5
)

// A tenant is a container that is confined to some cores.
type tenant struct {
	cpus limits.CPUs
	// use is what it has used of them all together.
	use float64
}

// choose returns count cores. It keeps those of own that it can, and adds those that the others use least.
func choose(all limits.CPUs, others []*tenant, own limits.CPUs, count int, shuffle func(int, func(i, j int))) limits.CPUs {
	load := map[int]float64{}
	for _, t := range others {
		for _, cpu := range t.cpus {
			load[cpu] += active + t.use/float64(len(t.cpus))
		}
	}
	order := slices.Clone(all)
	// The nodes of one host must not all begin with its first core.
	shuffle(len(order), func(i, j int) { order[i], order[j] = order[j], order[i] })
	slices.SortStableFunc(order, func(a, b int) int {
		if hasA, hasB := slices.Contains(own, a), slices.Contains(own, b); hasA != hasB {
			if hasA {
				return -1
			}
			return 1
		}
		return cmp.Compare(load[a], load[b])
	})
	return slices.Sorted(slices.Values(order[:count]))
}

// spread moves tenants from full cores to those on which they would meet less work.
// busy is each core's load. A move is made only if willing agrees.
func spread(all limits.CPUs, busy map[int]float64, tenants []*tenant, willing func() bool) {
	// What a tenant gets of a full core does not show what it wants, so it may want it all.
	wants := func(cpu int, use float64) float64 {
		if busy[cpu] >= full && use >= active {
			return 1
		}
		return use
	}
	type placement struct {
		*tenant
		cpu int
		use float64
	}
	var placements []placement
	load, used := map[int]float64{}, map[int]float64{}
	for _, t := range tenants {
		// The kernel does not say on which of its cores a container has run, so go by how busy each was.
		sum := 1e-9
		for _, cpu := range t.cpus {
			sum += busy[cpu]
		}
		for _, cpu := range t.cpus {
			use := t.use * busy[cpu] / sum
			load[cpu], used[cpu] = load[cpu]+wants(cpu, use), used[cpu]+use
			if busy[cpu] >= full && use >= active {
				placements = append(placements, placement{t, cpu, use})
			}
		}
	}
	for _, cpu := range all {
		load[cpu] += foreignWeight * max(busy[cpu]-used[cpu], 0)
	}
	slices.SortStableFunc(placements, func(a, b placement) int { return cmp.Compare(b.use, a.use) })
	for _, s := range placements {
		best := s.cpu
		for _, cpu := range all {
			if load[cpu] < load[best] && !slices.Contains(s.cpus, cpu) {
				best = cpu
			}
		}
		if load[best]+gain < load[s.cpu]-1 && willing() {
			load[s.cpu]--
			load[best]++
			s.cpus = slices.Clone(s.cpus)
			s.cpus[slices.Index(s.cpus, s.cpu)] = best
			slices.Sort(s.cpus)
		}
	}
}
