package monitor

import (
	"testing"
	"time"
)

func TestAContainerGetsItsPartOfTheSandboxsCPUTime(t *testing.T) {
	last := sandboxTimes{own: 100, all: 100, host: 100}
	for now, want := range map[sandboxTimes]time.Duration{
		{own: 100, all: 900, host: 900}: 0,   // It was idle beside a busy one.
		{own: 300, all: 500, host: 200}: 50,  // Both waited for a busy host.
		{own: 50, all: 50, host: 200}:   0,   // A process has left gVisor's count.
		{own: 300, all: 200, host: 200}: 100, // So has another container.
	} {
		if got := now.since(last); got != want {
			t.Errorf("%+v: got %d, want %d", now, got, want)
		}
	}
}
