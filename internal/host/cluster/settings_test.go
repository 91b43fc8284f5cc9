package cluster

import (
	"fmt"
	"testing"

	"kelp/internal/contract/config"
)

func TestMountsAreDroppedOnlyOnRequest(t *testing.T) {
	a, b, otherA := config.Mount{Host: "/ha", Node: "/a"}, config.Mount{Host: "/hb", Node: "/b"}, config.Mount{Host: "/a2", Node: "/a", ReadOnly: true}
	c := config.Mount{Host: "/a", Node: "/c"}
	earlier := []config.Mount{a, b}
	for want, s := range map[string]Settings{
		"[/ha:/a /hb:/b /a:/c]": {Mounts: []config.Mount{c, a}},
		"[/a2:/a:ro /hb:/b]":    {Mounts: []config.Mount{otherA}},
		"[/hb:/b]":              {Unmounts: []string{"/a"}},
		"[/ha:/a]":              {Unmounts: []string{"/hb"}},
		"[/a:/c]":               {Unmounts: []string{"/a", "/b"}, Mounts: []config.Mount{c}},
	} {
		if got, err := s.changeMounts(earlier, earlier); err != nil || fmt.Sprint(got) != want {
			t.Errorf("%+v gives %v, %v; want %s", s, got, err, want)
		}
	}
	_, err := Settings{Unmounts: []string{"/typo"}}.changeMounts(earlier, earlier)
	wantError(t, err, "/ha:/a, /hb:/b")
}
