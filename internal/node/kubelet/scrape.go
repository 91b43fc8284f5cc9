package kubelet

import (
	"context"
	"maps"
	"sync"
	"time"
	_ "unsafe" // go:linkname needs it

	"github.com/google/cadvisor/lib/model"
	"k8s.io/kubernetes/pkg/kubelet"
	"k8s.io/kubernetes/pkg/kubelet/cadvisor"
	"k8s.io/kubernetes/pkg/kubelet/oom"

	"kelp/internal/contract/plan"
	"kelp/internal/node/kubelet/containerstats"
)

// scrapeTimeout keeps a shim that hangs from holding up every later scrape.
const scrapeTimeout = 30 * time.Second

// listContainers adds the containers to /metrics/cadvisor. Upstream's own collector
// then names and labels their series.
func listContainers(deps *kubelet.Dependencies, n *plan.Node) {
	machine := deps.CAdvisorInterface
	deps.CAdvisorInterface = &scraped{Interface: machine, containers: containerstats.Reader{Node: n, Disk: machine.ContainerFsInfo}}
}

type scraped struct {
	cadvisor.Interface

	mu         sync.Mutex
	containers containerstats.Reader
}

// GetRequestedContainersInfo is called for a scrape, and for nothing else.
func (s *scraped) GetRequestedContainersInfo(name string, options model.RequestOptions) (map[string]*model.ContainerInfo, error) {
	infos, err := s.Interface.GetRequestedContainersInfo(name, options)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), scrapeTimeout)
	defer cancel()
	conn, err := dialRuntime()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	containers, err := s.containers.Read(ctx, conn)
	if err != nil {
		return nil, err
	}
	for name, info := range containers {
		for oom.OOMEventsForContainer(name) < info.Stats[0].OOMEvents {
			recordOOMKill(name)
		}
	}
	maps.Copy(infos, containers)
	return infos, nil
}

// recordOOMKill adds to the count with which upstream overwrites cAdvisor's. Upstream
// takes it from the kernel's log, which a rootless node cannot read.
//
//go:linkname recordOOMKill k8s.io/kubernetes/pkg/kubelet/oom.recordOOMKill
func recordOOMKill(container string)
