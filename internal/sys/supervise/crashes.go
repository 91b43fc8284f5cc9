package supervise

import "time"

const (
	// longLife is how long a process must run for its earlier ends to be forgotten.
	longLife = 10 * time.Minute
	// loopEnds is how many ends in a row make a crash loop. It takes loopKills
	// for a process that is killed after it ran steadily, as a user may do.
	loopEnds, loopKills = 2, 5
)

// crashes tells a crash loop from a mishap.
type crashes struct {
	inARow int
	// probation is how long the next run must stay ready to end a crash loop.
	// It is 0 if there is none.
	probation time.Duration
}

// add counts a run that ended by itself, or was killed, after life.
func (c *crashes) add(life time.Duration, killed bool) {
	if life > longLife {
		*c = crashes{}
	}
	c.inARow++
	enough := loopEnds
	if killed && life > steadyAfter {
		enough = loopKills
	}
	if c.probation = 0; c.inARow >= enough {
		c.probation = max(steadyAfter, 2*life)
	}
}
