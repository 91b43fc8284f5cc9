package containerstats

import (
	"math"
	"os"
	"path"
	"strconv"
	"time"

	"github.com/containerd/cgroups/v3/cgroup2"
	"github.com/containerd/cgroups/v3/cgroup2/stats"
	"github.com/google/cadvisor/lib/model"

	"kelp/internal/sys/cgroup"
)

// Cgroup describes one of the node's cgroups, by its path.
func Cgroup(name string) (*model.ContainerInfo, error) {
	figures, err := readCgroup(name, cgroup2.StatAll)
	if err != nil {
		return nil, err
	}
	cpu, memory := figures.GetCPU(), figures.GetMemory()
	sample := &model.ContainerStats{
		Timestamp: time.Now(),
		Cpu:       &model.CpuStats{Usage: model.CpuUsage{Total: cpu.GetUsageUsec() * microsecond}, CFS: cfsOf(cpu)},
		Memory: &model.MemoryStats{
			Usage: memory.GetUsage(), WorkingSet: memory.GetUsage() - min(memory.GetUsage(), memory.GetInactiveFile()), RSS: memory.GetAnon(),
		},
	}
	addDetail(sample, figures)
	spec := model.ContainerSpec{HasCpu: true, HasMemory: true, Memory: model.MemorySpec{Limit: min(memory.GetUsageLimit(), math.MaxInt64)}}
	dir := cgroup.Dir(cgroup.Mount).Sub(name)
	if limit := dir.Words("cpu.max"); len(limit) == 2 {
		spec.Cpu.Quota, _ = strconv.ParseUint(limit[0], 10, 64) // It may be "max".
		spec.Cpu.Period, _ = strconv.ParseUint(limit[1], 10, 64)
	}
	if len(dir.Words("memory.current")) == 0 {
		spec.HasMemory, sample.Memory = false, nil
	}
	return &model.ContainerInfo{ContainerReference: model.ContainerReference{Name: name}, Spec: spec, Stats: []*model.ContainerStats{sample}}, nil
}

// throttling reads a container's cgroup. A gVisor container has none, and is throttled with its pod.
func throttling(pod, container string) model.CpuCFS {
	name := path.Join(pod, container)
	if _, err := os.Stat(cgroup.Mount + name); err != nil {
		name = pod
	}
	figures, _ := readCgroup(name, cgroup2.StatCPU)
	return cfsOf(figures.GetCPU())
}

func cfsOf(cpu *stats.CPUStat) model.CpuCFS {
	return model.CpuCFS{
		Periods: cpu.GetNrPeriods(), ThrottledPeriods: cpu.GetNrThrottled(), ThrottledTime: cpu.GetThrottledUsec() * microsecond,
		BurstsPeriods: cpu.GetNrBursts(), BurstTime: cpu.GetBurstUsec() * microsecond,
	}
}

func readCgroup(name string, parts cgroup2.StatMask) (*stats.Metrics, error) {
	group, err := cgroup2.Load(name)
	if err != nil {
		return nil, err
	}
	return group.StatFiltered(parts)
}
