package supervise

import (
	"testing"
	"time"
)

func TestCrashLoopOutlastsTheTimeBetweenCrashes(t *testing.T) {
	for _, life := range []time.Duration{0, 5 * time.Second, 45 * time.Second, longLife} {
		for _, killed := range []bool{false, true} {
			var c crashes
			if c.add(life, killed); c.probation != 0 {
				t.Errorf("one end after %s is a crash loop", life)
			}
			c.add(life, killed)
			if want := !killed || life <= steadyAfter; (c.probation > life) != want {
				t.Errorf("two ends after %s, killed %t: a probation of %s", life, killed, c.probation)
			}
			for range loopKills - 2 {
				c.add(life, killed)
			}
			if c.probation <= life {
				t.Errorf("a process that always ends after %s is trusted after %s", life, c.probation)
			}
			if c.add(time.Hour, killed); c.probation != 0 {
				t.Error("an hour's run has not ended the crash loop")
			}
		}
	}
}
