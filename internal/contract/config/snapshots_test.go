package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestSnapshotSettings(t *testing.T) {
	for settings, want := range map[string]string{
		`schedule: "0 */12 * * *"`: "<nil>",
		`schedule: "@daily"`:       "<nil>",
		`schedule: "@every 90m"`:   "<nil>",
		`schedule: daily`:          "expected exactly 5 fields",
		`schedule: "0 0 30 2 *"`:   "never comes",
		`schedule: "@every -1h"`:   "shortest interval",
		`schedule: "TZ=UTC"`:       "no time zone",
		`keep: 1001`:               "snapshots.keep",
		`keep: -1`:                 "snapshots.keep",
	} {
		if _, err := Read(strings.NewReader("apiVersion: kelp/v1\nsnapshots: {"+settings+"}"), "file", "/", "/"); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %v, want %q", settings, err, want)
		}
	}
}
