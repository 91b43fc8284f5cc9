package cli

import (
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestALongLoadSaysHowFarItIs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out strings.Builder
		m := &meter{Reader: strings.NewReader(strings.Repeat("x", 3e6))}
		stop := newProgress(&out).Detail("Loading", m.String)
		for range 2 {
			_, _ = io.CopyN(io.Discard, m, 2e6)
			time.Sleep(detailEvery + time.Second)
		}
		stop()
		time.Sleep(time.Minute)
		if want := "Loading: 2 MB\nLoading: unpacking 3 MB\n"; out.String() != want {
			t.Errorf("got %q, want %q", out.String(), want)
		}
	})
}
