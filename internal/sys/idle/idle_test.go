package idle

import (
	"maps"
	"testing"
)

const mb = 1 << 20

func TestMemoryPolicy(t *testing.T) {
	release := memoryAction{release: true}
	burstBegins := memoryAction{gcPercent: burstGCPercent}
	burstEnds := memoryAction{gcPercent: normalGCPercent, release: true}
	for _, c := range []struct {
		name   string
		bursts bool
		liveMB uint64
		// allocatedMB has a number for each period, and want the actions by period.
		allocatedMB []uint64
		want        map[int]memoryAction
	}{
		{"it releases once after each piece of work", false, 40,
			[]uint64{50, 1, 0, 0, 0, 50, 50, 0, 0, 0}, map[int]memoryAction{2: release, 8: release}},
		{"it does not release during work with short pauses", false, 40,
			[]uint64{50, 0, 50, 0, 2, 2, 2}, nil},
		{"a small heap waits for the least garbage", false, 4,
			[]uint64{1, 1, 1, 1, 1, 1, 1, 1}, map[int]memoryAction{3: release, 7: release}},
		{"a large heap waits for more", false, 400,
			[]uint64{90, 0, 0, 0, 10, 0, 0}, map[int]memoryAction{6: release}},
		{"a burst that ends in quiet releases only once", true, 20,
			[]uint64{50, 0, 0, 0, 0, 0, 50, 0, 0, 0, 0, 0}, map[int]memoryAction{3: burstEnds, 6: burstBegins, 9: burstEnds}},
		{"a process that is never quiet releases after a burst alone", true, 20,
			[]uint64{50, 5, 5, 5, 5, 5, 5, 5}, map[int]memoryAction{3: burstEnds}},
		{"a pause does not end a burst", true, 20,
			[]uint64{50, 0, 0, 50, 0, 0, 50}, nil},
		{"work that is no burst is released in the quiet after it", true, 20,
			[]uint64{50, 0, 0, 0, 8, 0, 0, 0}, map[int]memoryAction{3: burstEnds, 6: release}},
	} {
		p := memoryPolicy{MemoryOptions: MemoryOptions{Bursts: c.bursts}}
		got := map[int]memoryAction{}
		for period, allocated := range c.allocatedMB {
			if action := p.next(heap{recent: allocated * mb, live: c.liveMB * mb}); action != (memoryAction{}) {
				got[period] = action
			}
		}
		if !maps.Equal(got, c.want) {
			t.Errorf("%s: got %+v, want %+v", c.name, got, c.want)
		}
	}
}

func TestIdlesSlowlyAndWakesAtOnce(t *testing.T) {
	var p wakeupPolicy
	for period := 1; period <= 10; period++ {
		if p.observe(heap{recent: idleBytes / 2}); p.idle() != (period >= 8) {
			t.Errorf("after %d periods of little work, idle is %v", period, p.idle())
		}
	}
	if p.observe(heap{recent: 2 * idleBytes}); p.idle() {
		t.Error("it stays idle through work")
	}
}
