package memlimit

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

// model is a container whose use is a function of its age.
type model struct {
	began        time.Time
	use          func(age time.Duration) uint64
	sharers      uint64
	cheap, exact int
}

func (m *model) HeldAtMost() uint64 { m.cheap++; return m.use(time.Since(m.began)) * m.sharers }
func (m *model) Held() uint64       { m.exact++; return m.use(time.Since(m.began)) }

func TestWatch(t *testing.T) {
	const limit, never = 1000, time.Hour
	jumpAt := func(at time.Duration) func(time.Duration) uint64 {
		return func(age time.Duration) uint64 {
			if age < at {
				return 600
			}
			return 2000
		}
	}
	for name, c := range map[string]struct {
		use           func(time.Duration) uint64
		sharers       uint64
		limit         uint64
		passes, delay time.Duration
	}{
		"at its start":           {jumpAt(250 * time.Millisecond), 1, limit, 250 * time.Millisecond, fast},
		"all at once":            {jumpAt(time.Minute), 1, limit, time.Minute, slow},
		"steadily":               {func(age time.Duration) uint64 { return uint64(age / (20 * time.Millisecond)) }, 1, limit, 20020 * time.Millisecond, 2 * fast},
		"shared by forks":        {jumpAt(2 * never), 10, limit, never, 0},
		"with no limit":          {jumpAt(0), 1, 0, never, 0},
		"idle below their limit": {jumpAt(2 * never), 1, limit, never, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), never)
			defer cancel()
			m := &model{began: time.Now(), use: c.use, sharers: c.sharers}
			passed := Watch(ctx, m, func() uint64 { return c.limit })
			if late := time.Since(m.began) - c.passes; passed != (c.passes != never) || late < 0 || late > c.delay {
				t.Errorf("%s: returned %v, %v late", name, passed, late)
			}
			if !passed && (m.cheap > int(never/slow)+50 || c.sharers == 1 && m.exact > 0) {
				t.Errorf("%s: %d cheap and %d exact looks", name, m.cheap, m.exact)
			}
		})
	}
}
