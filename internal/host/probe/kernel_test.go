package probe

import (
	"math"
	"strings"
	"testing"
	"testing/fstest"

	"kelp/internal/contract/plan"
)

func TestMaxProcessesIsTheLowestLimit(t *testing.T) {
	root := fstest.MapFS{
		"proc/sys/kernel/pid_max":             {Data: []byte("32768\n")},
		"proc/sys/kernel/threads-max":         {Data: []byte("190000\n")},
		"sys/fs/cgroup/user/pids.max":         {Data: []byte("10000\n")},
		"sys/fs/cgroup/user/session/pids.max": {Data: []byte("max\n")},
		"sys/fs/cgroup/pids/job/pids.max":     {Data: []byte("700\n")},
	}
	for _, c := range []struct {
		membership string
		own, want  uint64
	}{
		{"0::/\n", math.MaxUint64, 32768},
		{"0::/user/session\n", 96000, 10000},
		{"0::/user/session\n", 4096, 4096},
		{"8:pids:/job/step\n4:memory:/user\n0::/\n", 4096, 700},
		{"4:memory:/job\n", 4096, 4096},
	} {
		if got := maxProcesses(root, c.membership, c.own); got != c.want {
			t.Errorf("%q with a limit of %d: got %d, want %d", c.membership, c.own, got, c.want)
		}
	}
}

func TestStatusSaysWhatAKernelLacks(t *testing.T) {
	old, recent := plan.Kernel{MaxProcesses: 4096, Autogroup: true}, plan.Kernel{MaxProcesses: 4096, OwnPIDMax: true, TimeSlices: true}
	all := []string{"cpu", "pids"}
	for _, c := range []struct{ got, has, lacks string }{
		{DescribeProcesses(nil, old), "Linux 6.14", "each container"},
		{DescribeProcesses(nil, recent), "each container", "Linux"},
		{DescribeProcesses(all, old), "each pod", "Linux"},
		{DescribePriority(nil, old), "sessions", "\n"},
		{DescribePriority(all, old), "Linux 6.12", "other programs"},
		{DescribePriority(nil, recent), "other programs", "Linux"},
	} {
		if !strings.Contains(c.got, c.has) || strings.Contains(c.got, c.lacks) {
			t.Errorf("%q should have %q and lack %q", c.got, c.has, c.lacks)
		}
	}
}
