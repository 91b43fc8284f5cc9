package kubelet

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/google/cadvisor/lib/fs"
	cadvisormachine "github.com/google/cadvisor/lib/machine"
	"github.com/google/cadvisor/lib/model"
	"github.com/google/cadvisor/lib/utils/sysfs"
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"

	"kelp/internal/contract/nodefs"
)

// machine stands in for cAdvisor, which reads the node's figures from cgroups
// that are not the node's own, and knows only some kinds of file system. The
// figures of containers come from the runtime.
type machine struct {
	root string

	mu sync.Mutex
	// last is the sample that the current rate of CPU use is measured from.
	last *model.ContainerStats
}

func newMachine(kubeletRoot string) *machine { return &machine{root: kubeletRoot} }

func (*machine) Start() error { return nil }

// noFilesystems keeps cAdvisor's machine report from looking at mounts.
type noFilesystems struct{ fs.FsInfo }

func (noFilesystems) GetGlobalFsInfo() ([]fs.Fs, error) { return nil, nil }

func (*machine) MachineInfo(klog.Logger) (*model.MachineInfo, error) {
	info, err := cadvisormachine.Info(sysfs.NewRealSysFs(), noFilesystems{}, true)
	if err != nil {
		return nil, err
	}
	// Without the hugetlb controller, huge pages could not be held to a request.
	info.HugePages = nil
	return info, nil
}

func (*machine) VersionInfo() (*model.VersionInfo, error) {
	return &model.VersionInfo{KernelVersion: cadvisormachine.KernelVersion(), ContainerOsVersion: cadvisormachine.ContainerOsVersion()}, nil
}

func (m *machine) RootFsInfo() (model.FsInfo, error) { return m.GetDirFsInfo(m.root) }

func (m *machine) ImagesFsInfo(context.Context) (model.FsInfo, error) {
	return m.GetDirFsInfo(nodefs.ContainerdRoot)
}

func (m *machine) ContainerFsInfo(ctx context.Context) (model.FsInfo, error) {
	return m.ImagesFsInfo(ctx)
}

func (*machine) GetDirFsInfo(path string) (model.FsInfo, error) {
	var st unix.Stat_t
	var disk unix.Statfs_t
	if err := errors.Join(unix.Stat(path, &st), unix.Statfs(path, &disk)); err != nil {
		return model.FsInfo{}, fmt.Errorf("inspect %s: %w", path, err)
	}
	block := uint64(disk.Frsize)
	info := model.FsInfo{
		Timestamp:  time.Now(),
		Device:     strconv.FormatUint(st.Dev, 10),
		Mountpoint: nodefs.Var,
		Capacity:   disk.Blocks * block,
		Available:  disk.Bavail * block,
		Usage:      (disk.Blocks - disk.Bfree) * block,
	}
	if disk.Files > 0 { // Some file systems do not count inodes.
		info.Inodes, info.InodesFree = &disk.Files, &disk.Ffree
	}
	return info, nil
}

func (m *machine) GetRequestedContainersInfo(name string, options model.RequestOptions) (map[string]*model.ContainerInfo, error) {
	infos, err := m.ContainerInfoV2(name, options)
	if err != nil {
		return nil, err
	}
	return map[string]*model.ContainerInfo{name: new(infos[name])}, nil
}

// ContainerInfoV2 reports the whole machine, whatever cgroup is asked for: the
// kubelet asks for the root, and for its own, which is the root here too.
func (m *machine) ContainerInfoV2(name string, _ model.RequestOptions) (map[string]model.ContainerInfo, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return nil, err
	}
	stat, err := proc.Stat()
	if err != nil {
		return nil, err
	}
	memory, err := proc.Meminfo()
	if err != nil {
		return nil, err
	}
	sample := newSample(time.Now(), stat.CPUTotal, memory)
	m.addRate(sample)
	return map[string]model.ContainerInfo{name: {
		ContainerReference: model.ContainerReference{Name: name},
		Spec: model.ContainerSpec{
			CreationTime: time.Unix(int64(stat.BootTime), 0),
			HasCpu:       true,
			HasMemory:    true,
			Memory:       model.MemorySpec{Limit: orZero(memory.MemTotalBytes), SwapLimit: orZero(memory.SwapTotalBytes)},
		},
		Stats: []*model.ContainerStats{sample},
	}}, nil
}

func newSample(now time.Time, cpu procfs.CPUStat, memory procfs.Meminfo) *model.ContainerStats {
	user := uint64((cpu.User + cpu.Nice) * 1e9)
	system := uint64((cpu.System + cpu.IRQ + cpu.SoftIRQ) * 1e9)
	total := orZero(memory.MemTotalBytes)
	return &model.ContainerStats{
		Timestamp: now,
		Cpu:       &model.CpuStats{Usage: model.CpuUsage{Total: user + system, User: user, System: system}},
		Memory: &model.MemoryStats{
			Usage:      total - orZero(memory.MemFreeBytes),
			WorkingSet: total - orZero(memory.MemAvailableBytes),
			RSS:        orZero(memory.AnonPagesBytes),
			Cache:      orZero(memory.CachedBytes),
			Swap:       orZero(memory.SwapTotalBytes) - orZero(memory.SwapFreeBytes),
		},
	}
}

// addRate sets the sample's CPU use per second. The kernel counts in ticks, so
// a rate over less than a second would be noise, and the last one stands.
func (m *machine) addRate(sample *model.ContainerStats) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.last == nil {
		m.last = sample
		return
	}
	elapsed := sample.Timestamp.Sub(m.last.Timestamp)
	if elapsed < time.Second || sample.Cpu.Usage.Total < m.last.Cpu.Usage.Total {
		sample.CpuInst = m.last.CpuInst
		return
	}
	used := sample.Cpu.Usage.Total - m.last.Cpu.Usage.Total
	sample.CpuInst = &model.CpuInstStats{Usage: model.CpuInstUsage{Total: uint64(float64(used) / elapsed.Seconds())}}
	m.last = sample
}

func orZero(p *uint64) uint64 {
	if p == nil {
		return 0
	}
	return *p
}
