package client

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestAwaitOrWarnGivesUpFailsOrWaits(t *testing.T) {
	cause := errors.New("the cause")
	for name, c := range map[string]struct {
		patience time.Duration
		err      error
		fails    bool
		after    time.Duration
	}{
		"permanent":                 {time.Minute, Permanent(cause), true, 0},
		"refused":                   {0, Refused(cause), true, refusalTime},
		"refused in an old cluster": {time.Minute, Refused(cause), false, time.Minute},
		"slow":                      {0, cause, true, 2 * time.Minute},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
				defer cancel()
				s, began := Startup{Patience: c.patience}, time.Now()
				err := s.AwaitOrWarn(ctx, "it", func(context.Context) error { return c.err })
				if took := time.Since(began).Truncate(time.Second); (err != nil) != c.fails || took != c.after || !c.fails && len(s.gaveUp) != 1 {
					t.Errorf("after %s: %v, %q", took, err, s.gaveUp)
				}
			})
		})
	}
}
