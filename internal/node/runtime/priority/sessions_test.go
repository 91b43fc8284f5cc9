package priority

import (
	"math"
	"testing"
)

// machine plays the kernel: it has each session's CPU time and nice value.
type machine struct {
	known sessions
	ticks map[int]int64
	nice  map[int]int
}

// pass lets a period go by, in which each session uses the ticks of its index. One that uses
// fewer than none is waiting for a CPU. It returns how many weights were changed.
func (m *machine) pass(used ...int64) int {
	now := sessions{}
	for id, ticks := range used {
		m.ticks[id] += max(ticks, 0)
		now[id] = &session{pids: []int{id}, ticks: m.ticks[id], running: ticks < 0}
	}
	m.known = m.known.next(now)
	wrong := m.known.toChange(func(s *session) (int, bool) { return m.nice[s.pids[0]], true })
	for _, s := range wrong {
		m.nice[s.pids[0]] = s.want
	}
	return len(wrong)
}

func newMachine() *machine { return &machine{ticks: map[int]int64{}, nice: map[int]int{}} }

func TestBusySessionsTogetherWeighAsMuchAsOne(t *testing.T) {
	for busy := 1; busy <= 64; busy++ {
		for _, ticks := range []int64{20, -1} {
			m, used := newMachine(), []int64{1}
			for range busy {
				used = append(used, ticks)
			}
			m.pass(used...)
			m.pass(used...)
			var weight float64
			for id := range busy {
				weight += math.Pow(niceFactor, -float64(m.nice[id+1]))
			}
			if weight < 0.75 || weight > 1.01 || m.nice[0] != 0 {
				t.Errorf("%d sessions that use %d ticks weigh %.2f, and a quiet one has the nice value %d", busy, ticks, weight, m.nice[0])
			}
			if changed := m.pass(used...); changed != 0 {
				t.Errorf("%d of %d sessions were changed again", changed, busy)
			}
		}
	}
}

func TestAWeightFollowsItsSession(t *testing.T) {
	m := newMachine()
	m.pass(50, 50, 50, 50)
	m.pass(50, 50, 50, 50)
	lowered := m.nice[0]
	m.nice[0] = 0
	if m.pass(50, 50, 50, 50); lowered == 0 || m.nice[0] != lowered {
		t.Errorf("a session that raised itself has the nice value %d, and had %d", m.nice[0], lowered)
	}
	if m.pass(100, 0, 0, 0); m.nice[0] != 0 || m.nice[1] != 0 {
		t.Errorf("with one busy session left, the nice values are %v", m.nice)
	}
}
