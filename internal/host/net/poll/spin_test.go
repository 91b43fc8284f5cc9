package poll

import (
	"testing"
	"time"
)

// spins plays waits that begin gap apart and end after took, and returns the share that spin.
func (s *Spinner) spins(gap time.Duration, took func(wait int) time.Duration) float64 {
	const waits = 100000
	count := 0
	for i := range waits {
		if s.worthwhile(s.last.Add(gap)) {
			count++
			s.settle(took(i))
		}
	}
	return float64(count) / waits
}

func TestSpinnerSpinsOnlyWhereThatPays(t *testing.T) {
	const quick, vain = spinTime / 4, spinTime + 1
	always := func(d time.Duration) func(int) time.Duration { return func(int) time.Duration { return d } }
	s := Spinner{Limit: spinTime}
	for _, c := range []struct {
		name        string
		gap         time.Duration
		took        func(int) time.Duration
		least, most float64
	}{
		{"sparse traffic", time.Millisecond, always(quick), 0, 0},
		{"a quick exchange", spinTime / 2, always(quick), 1, 1},
		{"a distant peer", 2 * spinTime, always(vain), 0, 0.01},
		{"a machine with no core to spare", spinTime, always(4 * time.Millisecond), 0, 0.001},
		{"a quick exchange that pauses now and then", spinTime / 2, func(i int) time.Duration { return map[bool]time.Duration{true: vain, false: quick}[i%100 == 0] }, 0.9, 1},
	} {
		if share := s.spins(c.gap, c.took); share < c.least || share > c.most {
			t.Errorf("with %s, %g of the waits spin; want %g to %g", c.name, share, c.least, c.most)
		}
	}
	if s.Streaming(); s.worthwhile(s.last) {
		t.Error("it spins in a stream")
	}
}
