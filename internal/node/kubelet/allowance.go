package kubelet

import (
	"cmp"
	"sync"
	"time"

	"github.com/google/cadvisor/lib/model"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/kubelet/cadvisor"

	"kelp/internal/contract/plan"
	"kelp/internal/node/runtime/proctree"
)

// withAllowance makes a node that was started with a share of the machine as
// large as that share.
func withAllowance(m *machine, a plan.Allowance) cadvisor.Interface {
	if a == (plan.Allowance{}) {
		return m
	}
	return &share{machine: m, allowance: a}
}

// share counts only the node's own processes against its allowance. The
// machine's figures include other people's jobs.
type share struct {
	*machine
	allowance plan.Allowance
	processes proctree.Whole
	rates     machine

	mu    sync.Mutex
	read  time.Time
	usage proctree.Usage
}

func (s *share) MachineInfo(log klog.Logger) (*model.MachineInfo, error) {
	info, err := s.machine.MachineInfo(log)
	if err != nil {
		return nil, err
	}
	info.NumCores = cmp.Or(s.allowance.CPUs, info.NumCores)
	info.MemoryCapacity = cmp.Or(s.allowance.MemoryBytes, info.MemoryCapacity)
	return info, nil
}

func (s *share) GetRequestedContainersInfo(name string, options model.RequestOptions) (map[string]*model.ContainerInfo, error) {
	infos, err := s.ContainerInfoV2(name, options)
	if err != nil {
		return nil, err
	}
	return map[string]*model.ContainerInfo{name: new(infos[name])}, nil
}

func (s *share) ContainerInfoV2(name string, options model.RequestOptions) (map[string]model.ContainerInfo, error) {
	infos, err := s.machine.ContainerInfoV2(name, options)
	if err != nil {
		return nil, err
	}
	info := infos[name]
	sample := *info.Stats[0]
	at, own := s.own()
	if s.allowance.CPUs > 0 {
		sample.Timestamp, sample.CpuInst = at, nil
		sample.Cpu = &model.CpuStats{Usage: model.CpuUsage{Total: uint64(own.User + own.System), User: uint64(own.User), System: uint64(own.System)}}
		s.rates.addRate(&sample)
	}
	if s.allowance.MemoryBytes > 0 {
		// The kubelet evicts when either the share or the machine runs out.
		held, free := own.Anon+own.Shared, info.Spec.Memory.Limit-sample.Memory.WorkingSet
		info.Spec.Memory.Limit = min(s.allowance.MemoryBytes, held+free)
		sample.Memory = &model.MemoryStats{Usage: own.Resident, WorkingSet: min(held, info.Spec.Memory.Limit), RSS: own.Anon, Cache: own.File, Swap: own.Swap}
	}
	info.Stats = []*model.ContainerStats{&sample}
	return map[string]model.ContainerInfo{name: info}, nil
}

// own serves the several questions of one summary from one walk through /proc.
func (s *share) own() (time.Time, proctree.Usage) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Since(s.read) > time.Second {
		s.read, s.usage = time.Now(), s.processes.Usage()
	}
	return s.read, s.usage
}
