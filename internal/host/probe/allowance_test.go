package probe

import (
	"math"
	"testing"
	"testing/fstest"
)

func TestCgroupLimits(t *testing.T) {
	none := math.Inf(1)
	for name, c := range map[string]struct {
		membership   string
		files        map[string]string
		cpus, memory float64
	}{
		"a job on v2": {"0::/slurm/job_7/step_0\n", map[string]string{
			"slurm/job_7/step_0/memory.max": "max\n", "slurm/job_7/step_0/cpu.max": "max 100000\n",
			"slurm/job_7/memory.max": "4096\n", "slurm/job_7/cpu.max": "150000 100000\n",
			"slurm/memory.max": "8192\n", "slurm/job_8/memory.max": "1\n",
		}, 1.5, 4096},
		"a job on v1": {"4:memory:/job/step\n2:cpu,cpuacct:/job\n1:name=systemd:/x\n0::/\n", map[string]string{
			"memory/job/step/memory.limit_in_bytes": "9223372036854771712\n", "memory/job/memory.limit_in_bytes": "4096\n",
			"cpu/job/cpu.cfs_quota_us": "100000\n", "cpu/job/cpu.cfs_period_us": "50000\n",
			"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n",
		}, 2, 4096},
		"a container":  {"4:memory:/docker/abc\n", map[string]string{"memory/memory.limit_in_bytes": "4096\n"}, none, 4096},
		"throttled":    {"0::/\n", map[string]string{"memory.max": "max\n", "memory.high": "4096\n"}, none, 4096},
		"out of sight": {"0::/../../other\nnonsense\n", nil, none, none},
	} {
		mount := fstest.MapFS{}
		for path, text := range c.files {
			mount[path] = &fstest.MapFile{Data: []byte(text)}
		}
		if cpus, memory := cgroupLimits(mount, c.membership); cpus != c.cpus || memory != c.memory {
			t.Errorf("%s: got %v CPUs and %v bytes", name, cpus, memory)
		}
	}
}
