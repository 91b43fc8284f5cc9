package quota

import (
	"math/rand/v2"
	"net/netip"
	"testing"
)

func source(n int) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, 0, byte(n)}) }

func TestGreedySourcesLeaveRoom(t *testing.T) {
	p := New(16000)
	for n, want := range []int{15000, 938, 59} {
		got := 0
		for p.Take(source(n)) {
			got++
		}
		if got != want {
			t.Errorf("source %d got %d slots, want %d", n, got, want)
		}
	}
	if !p.Take(source(9)) {
		t.Error("a newcomer found no slot")
	}
}

func TestRandomUse(t *testing.T) {
	const size = 100
	random, p := rand.New(rand.NewPCG(1, 2)), New(size)
	var held [8]int
	total := 0
	for range 20000 {
		switch n := random.IntN(len(held)); {
		case random.IntN(3) == 0 && held[n] > 0:
			p.Return(source(n))
			held[n]--
			total--
		case p.Take(source(n)):
			held[n]++
			total++
		case held[n] == 0 && total < size:
			t.Fatalf("a source with nothing was refused, with %d of %d taken", total, size)
		}
		if open := p.Usage().Open; open != total || open > size {
			t.Fatalf("%d are open, want %d and at most %d", open, total, size)
		}
	}
	for n := range held {
		for range held[n] {
			p.Return(source(n))
		}
	}
	if len(p.held) != 0 {
		t.Errorf("the pool still remembers %v", p.held)
	}
}
