package keeper

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"kelp/internal/contract/plan"
)

func TestAFailedChangeIsTakenBack(t *testing.T) {
	for _, c := range []struct {
		step plan.Step
		// fault is what goes wrong when b gets revision 2, or in saving it.
		fault, wantErr, wantSteps string
		wantRevision              int
	}{
		{plan.Apply, "", "", "a apply 2, b apply 2, c apply 2, save 2", 2},
		{plan.Check, "", "", "a check 2, b check 2, c check 2", 1},
		{plan.Check, "refuses", "taken[2J", "a check 2, b check 2", 1},
		{plan.Apply, "refuses", "taken[2J", "a apply 2, b apply 2, a revert 3, b revert 3", 3},
		{plan.Apply, "hangs", "b does not acknowledge the settings: it gave no answer", "a apply 2, b apply 2, a revert 3, b revert 3", 3},
		{plan.Apply, "miscounts", "b does not acknowledge the settings: it answered for revision 9", "a apply 2, b apply 2, a revert 3, b revert 3", 3},
		{plan.Apply, "disk", "full", "a apply 2, b apply 2, c apply 2, save 2, a revert 3, b revert 3, c revert 3", 3},
		{plan.Revert, "refuses", "taken[2J", "a revert 2, b revert 2, c revert 2, save 2", 2},
	} {
		synctest.Test(t, func(t *testing.T) {
			old, next := Settings{Revision: 1}, Settings{Revision: 2}
			next.Config.Network.PublishToAllUsers = true
			var steps []string
			var parts []part
			for _, name := range []string{"a", "b", "c"} {
				parts = append(parts, part{name, func(ctx context.Context, change plan.Change) (plan.Ack, error) {
					ack := plan.Ack{Revision: change.Settings.Revision}
					steps = append(steps, fmt.Sprint(name, " ", change.Step, " ", ack.Revision))
					switch isNext := change.Settings.Config.Network.PublishToAllUsers; {
					case isNext != (ack.Revision == 2):
						t.Errorf("%v: revision %d has the wrong settings", c, ack.Revision)
					case name != "b" || !isNext:
					case c.fault == "refuses":
						ack.Failure = "taken\x1b[2J"
					case c.fault == "miscounts":
						ack.Revision = 9
					case c.fault == "hangs":
						<-ctx.Done()
					}
					return ack, context.Cause(ctx)
				}})
			}
			got, err := roll(parts, c.step, old, next, func(s Settings) error {
				if steps = append(steps, fmt.Sprint("save ", s.Revision)); c.fault == "disk" {
					return errors.New("full")
				}
				return nil
			})
			if (err == nil) != (c.wantErr == "") || err != nil && !strings.HasPrefix(err.Error(), c.wantErr) {
				t.Errorf("%v: got the error %v", c, err)
			}
			if !slices.Equal(steps, strings.Split(c.wantSteps, ", ")) || got.Revision != c.wantRevision || got.Config.Network.PublishToAllUsers != (got.Revision == 2) {
				t.Errorf("%v: took the steps %q, and left %+v in force", c, steps, got)
			}
		})
	}
}

// A process that was held up may get a change after the one that takes it back.
func TestAnOvertakenChangeIsIgnored(t *testing.T) {
	var inForce int
	f := plan.Follower{Handle: func(c plan.Change) error { inForce = c.Settings.Revision; return nil }}
	f.Take(plan.Change{Step: plan.Revert, Settings: plan.Settings{Revision: 3}})
	if ack := f.Take(plan.Change{Step: plan.Apply, Settings: plan.Settings{Revision: 2}}); inForce != 3 || ack.Revision != 3 {
		t.Errorf("revision %d is in force, and the answer was %+v", inForce, ack)
	}
}
