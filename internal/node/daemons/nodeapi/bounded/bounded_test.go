package bounded

import (
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestLimits(t *testing.T) {
	limits := Limits{Bytes: 1 << 20, Silence: time.Minute, BytesPerSecond: 1 << 10}
	for name, c := range map[string]struct {
		pieces, size int
		pause        time.Duration
		want         string
	}{
		"slow and steady": {1000, 1 << 10, time.Second, "<nil>"},
		"too much":        {1025, 1 << 10, 0, "more than the limit"},
		"a drip":          {1000, 1, time.Second, "less than 1 KiB a second"},
		"silence":         {2, 256 << 10, 61 * time.Second, "less than 1 KiB a second"},
	} {
		synctest.Test(t, func(t *testing.T) {
			r, w := io.Pipe()
			done := make(chan struct{})
			go func() {
				defer close(done)
				defer w.Close()
				for range c.pieces {
					_, _ = w.Write(make([]byte, c.size))
					time.Sleep(c.pause)
				}
			}()
			if _, err := io.Copy(io.Discard, limits.Reader(r)); !strings.Contains(fmt.Sprint(err), c.want) {
				t.Errorf("%s: got %v, want %q", name, err, c.want)
			}
			r.Close()
			<-done
		})
	}
}
