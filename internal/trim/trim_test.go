package trim

import "testing"

func TestTrimsWhenQuietAndWorthIt(t *testing.T) {
	const mb = 1 << 20
	var p policy
	for _, look := range []struct {
		why             string
		allocated, live uint64
		due             bool
	}{
		{"the start is busy", 10, 8, false},
		{"quiet after it", 11, 8, true},
		{"too little garbage", 12, 8, false},
		{"busy again", 100, 40, false},
		{"quiet again", 101, 40, true},
		{"busy, with a heap that grows", 150, 400, false},
		{"too little garbage for that heap", 151, 400, false},
		{"enough for the heap that is left", 152, 40, true},
	} {
		if got := p.due(look.allocated*mb, look.live*mb); got != look.due {
			t.Errorf("%s: due is %v", look.why, got)
		}
	}
}

func TestDozesSlowlyAndWakesAtOnce(t *testing.T) {
	var d dozer
	var allocated uint64
	for look := 1; look <= 10; look++ {
		allocated += wakeBytes / 2
		if d.look(allocated); d.dozing() != (look >= 8) {
			t.Errorf("after %d quiet looks, dozing is %v", look, d.dozing())
		}
	}
	if d.look(allocated + 2*wakeBytes); d.dozing() {
		t.Error("it dozes through work")
	}
}

func TestABurstBeginsAtOnceAndEndsSlowly(t *testing.T) {
	const live = 20 << 20
	var p pacer
	var allocated uint64
	for i, look := range []struct {
		bytes uint64
		burst bool
	}{{live, true}, {live / 10, true}, {live / 10, true}, {live / 10, false}, {live / 4, false}, {live, true}, {0, true}} {
		allocated += look.bytes
		if p.look(allocated, live); p.inBurst() != look.burst {
			t.Errorf("at look %d, a burst is %v", i, p.inBurst())
		}
	}
}
