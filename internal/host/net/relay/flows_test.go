package relay

import (
	"errors"
	"net/netip"
	"slices"
	"testing"
	"time"

	"kelp/internal/host/net/poll"
	"kelp/internal/host/net/quota"
)

// The loop never runs, so its clock stands still.
func newTable(t *testing.T, pool *quota.Pool, release func(int)) (*Flows[int], func(pod byte, port int) *Flow[int]) {
	loop, err := poll.New()
	if err != nil {
		t.Fatal(err)
	}
	table := NewFlows(loop, pool, release)
	return table, func(pod byte, port int) *Flow[int] {
		key := Key{Src: netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 0, 0, pod}), uint16(port))}
		f, _ := table.Open(key, func(f *Flow[int]) error {
			if f.Value = port; port == 0 {
				return errors.New("no socket")
			}
			return nil
		})
		return f
	}
}

func TestFullSourceLosesItsIdlestFlow(t *testing.T) {
	var released []int
	pool := quota.New(16)
	table, open := newTable(t, pool, func(port int) { released = append(released, port) })
	other, first := open(2, 100), open(1, 1)
	for port := 2; port <= 15; port++ {
		open(1, port)
	}
	first.Touch()
	if open(1, 16) == nil || open(1, 17) == nil || !slices.Equal(released, []int{2, 3}) || table.Get(other.Key) != other {
		t.Errorf("the flows %v ended, want 2 and 3", released)
	}
	table.CloseIf(func(*Flow[int]) bool { return true })
	if open(1, 0) != nil || pool.Usage().Open != 0 || len(table.sources) != 0 {
		t.Errorf("an empty table holds %d slots and %d sources", pool.Usage().Open, len(table.sources))
	}
}

func TestNewFlowRateIsForEachSource(t *testing.T) {
	_, open := newTable(t, quota.New(MaxFlows), func(int) {})
	opened := 0
	for open(1, opened+1) != nil && opened <= MaxFlows {
		opened++
	}
	if opened != NewFlowRate || open(2, 1) == nil {
		t.Errorf("one source opened %d flows in an instant, want %d and room for another source", opened, NewFlowRate)
	}
}

func TestExpiry(t *testing.T) {
	second := func(n int64) time.Time { return time.Unix(n, 0) }
	for _, c := range []struct {
		used, now int64
		want      bool
	}{{1, 31, false}, {1, 32, true}, {10, 190, false}, {10, 191, true}} {
		if got := expired(second(0), second(c.used), second(c.now)); got != c.want {
			t.Errorf("used at %d s: expired at %d s is %v", c.used, c.now, got)
		}
	}
}
