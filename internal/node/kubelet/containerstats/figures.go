package containerstats

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/containerd/cgroups/v3/cgroup2/stats"
	"github.com/google/cadvisor/lib/model"
	"github.com/prometheus/procfs"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const microsecond = uint64(time.Microsecond)

// specOf has the limits as they are now, after any resize. A container that has ended has none.
func specOf(status *cri.ContainerStatus, sample *model.ContainerStats) model.ContainerSpec {
	limits := status.GetResources().GetLinux()
	amount := func(n int64) uint64 { return uint64(max(n, 0)) }
	return model.ContainerSpec{
		CreationTime: time.Unix(0, status.CreatedAt), StartTime: time.Unix(0, status.StartedAt),
		Labels: status.Labels, Image: status.GetImage().GetImage(),
		HasCpu: sample.Cpu != nil, HasMemory: sample.Memory != nil,
		Cpu:    model.CpuSpec{Limit: amount(limits.GetCpuShares()), Quota: amount(limits.GetCpuQuota()), Period: amount(limits.GetCpuPeriod())},
		Memory: model.MemorySpec{Limit: amount(limits.GetMemoryLimitInBytes())},
	}
}

// sampleOf takes the figures that the kubelet's other endpoints have too.
func sampleOf(s *cri.ContainerStats, snapshotter string, disk model.FsInfo) *model.ContainerStats {
	faults := model.MemoryStatsMemoryData{Pgfault: s.Memory.GetPageFaults().GetValue(), Pgmajfault: s.Memory.GetMajorPageFaults().GetValue()}
	// The device has no disk's name, since cAdvisor reports no reads and writes for it.
	layer := model.FsStats{Device: snapshotter, Limit: disk.Capacity, Usage: s.GetWritableLayer().GetUsedBytes().GetValue()}
	if disk.Inodes != nil {
		layer.Inodes, layer.InodesFree = *disk.Inodes, *disk.InodesFree
	}
	return &model.ContainerStats{
		Timestamp: time.Unix(0, s.Cpu.Timestamp),
		Cpu:       &model.CpuStats{Usage: model.CpuUsage{Total: s.Cpu.GetUsageCoreNanoSeconds().GetValue()}},
		Memory: &model.MemoryStats{
			Usage: s.Memory.GetUsageBytes().GetValue(), WorkingSet: s.Memory.GetWorkingSetBytes().GetValue(), RSS: s.Memory.GetRssBytes().GetValue(),
			ContainerData: faults, HierarchicalData: faults,
		},
		DiskIo: &model.DiskIoStats{}, Filesystem: []model.FsStats{layer},
	}
}

// addDetail adds the figures that CRI leaves out.
func addDetail(s *model.ContainerStats, m *stats.Metrics) {
	s.OOMEvents = m.GetMemoryEvents().GetOomKill()
	cpu := m.GetCPU()
	s.Cpu.Usage.User, s.Cpu.Usage.System = cpu.GetUserUsec()*microsecond, cpu.GetSystemUsec()*microsecond
	s.Cpu.PSI = pressure(cpu.GetPSI())

	from, to := m.GetMemory(), s.Memory
	to.Cache, to.MappedFile, to.Swap, to.MaxUsage = from.GetFile(), from.GetFileMapped(), from.GetSwapUsage(), from.GetMaxUsage()
	to.TotalActiveFile, to.TotalInactiveFile = from.GetActiveFile(), from.GetInactiveFile()
	to.FileDirty, to.FileWriteback, to.Pgscan, to.Pgsteal = from.GetFileDirty(), from.GetFileWriteback(), from.GetPgscan(), from.GetPgsteal()
	to.KernelUsage = from.GetKernelStack() + from.GetSlab()
	to.Events = model.MemoryEvents{High: m.GetMemoryEvents().GetHigh(), Max: m.GetMemoryEvents().GetMax()}
	to.PSI = pressure(from.GetPSI())

	s.DiskIo = &model.DiskIoStats{PSI: pressure(m.GetIo().GetPSI())}
	for _, io := range m.GetIo().GetUsage() {
		device := deviceName(io.Major, io.Minor)
		counts := func(read, written uint64) model.PerDiskStats {
			return model.PerDiskStats{Device: device, Major: io.Major, Minor: io.Minor, Stats: map[string]uint64{"Read": read, "Write": written}}
		}
		s.DiskIo.IoServiceBytes = append(s.DiskIo.IoServiceBytes, counts(io.Rbytes, io.Wbytes))
		s.DiskIo.IoServiced = append(s.DiskIo.IoServiced, counts(io.Rios, io.Wios))
	}
}

func pressure(p *stats.PSIStats) model.PSIStats {
	return model.PSIStats{Some: model.PSIData{Total: p.GetSome().GetTotal()}, Full: model.PSIData{Total: p.GetFull().GetTotal()}}
}

func deviceName(major, minor uint64) string {
	number := fmt.Sprintf("%d:%d", major, minor)
	if link, err := os.Readlink("/sys/dev/block/" + number); err == nil {
		return "/dev/" + filepath.Base(link)
	}
	return number
}

// traffic returns the counts of the links in a process's network namespace, or nil if it has ended.
func traffic(pid int) *model.NetworkStats {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return nil
	}
	links, err := process.NetDev()
	if err != nil {
		return nil
	}
	delete(links, "lo")
	var all model.NetworkStats
	for _, name := range slices.Sorted(maps.Keys(links)) {
		l := links[name]
		all.Interfaces = append(all.Interfaces, model.InterfaceStats{
			Name:    name,
			RxBytes: l.RxBytes, RxPackets: l.RxPackets, RxErrors: l.RxErrors, RxDropped: l.RxDropped,
			TxBytes: l.TxBytes, TxPackets: l.TxPackets, TxErrors: l.TxErrors, TxDropped: l.TxDropped,
		})
	}
	return &all
}
