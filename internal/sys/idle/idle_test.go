package idle

import (
	"maps"
	"runtime"
	"slices"
	"testing"
	"testing/synctest"
	"time"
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
			if action := p.next(reading{recent: allocated * mb, live: c.liveMB * mb}); action != (memoryAction{}) {
				got[period] = action
			}
		}
		if !maps.Equal(got, c.want) {
			t.Errorf("%s: got %+v, want %+v", c.name, got, c.want)
		}
	}
}

func TestWakeupPolicy(t *testing.T) {
	little, much, computes := reading{recent: idleBytes / 2}, reading{recent: 2 * idleBytes}, reading{cpu: wakeupPeriod}
	rest := func(periods int) []reading { return slices.Repeat([]reading{little}, periods) }
	for _, c := range []struct {
		name     string
		readings []reading
		idle     bool
	}{
		{"a short rest", rest(7), false},
		{"a long rest", rest(8), true},
		{"two short rests", append(append(rest(7), much), rest(7)...), false},
		{"routine work", append(rest(8), much, little, much), true},
		{"work that goes on", append(rest(8), much, much), false},
		{"work that allocates nothing", append(rest(8), computes), false},
	} {
		var p wakeupPolicy
		for _, r := range c.readings {
			p.observe(r)
		}
		if p.idle() != c.idle {
			t.Errorf("after %s, idle is %v", c.name, p.idle())
		}
	}
}

func TestWakeGivesTheCoresBackAtOnce(t *testing.T) {
	runtime.SetDefaultGOMAXPROCS()
	cores := runtime.GOMAXPROCS(0)
	synctest.Test(t, func(t *testing.T) {
		work.wake = make(chan struct{}, 1) // Only a channel of this test lets its clock run.
		go ReduceWakeups(t.Context(), WakeupOptions{OneCore: true})
		for range 2 {
			if time.Sleep(time.Minute + wakeupPeriod/4); runtime.GOMAXPROCS(0) != 1 {
				t.Fatal("an idle process keeps its cores")
			}
			Wake()
			if synctest.Wait(); runtime.GOMAXPROCS(0) != cores {
				t.Fatal("a woken process stays on one core")
			}
		}
	})
}
