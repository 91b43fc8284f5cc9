package kubelet

import (
	"context"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/cmd/kubelet/app/options"
	"k8s.io/kubernetes/pkg/kubelet"
	kubeletconfig "k8s.io/kubernetes/pkg/kubelet/config"
	kubetypes "k8s.io/kubernetes/pkg/kubelet/types"
	kubeletutil "k8s.io/kubernetes/pkg/kubelet/util"
	"k8s.io/kubernetes/pkg/volume"
)

// watchPodsPromptly has the kubelet watch its pods as soon as its cache holds
// its Node, with room for pods. Upstream looks only once a second. It would also take
// a joiner's Node that has no status yet, and fail the pods that wait there for good.
func watchPodsPromptly(ctx context.Context, s *options.KubeletServer, deps *kubelet.Dependencies) {
	var events struct{ record.EventRecorderLogger }
	deps.PodStartupLatencyTracker = kubeletutil.NewPodStartupLatencyTracker()
	deps.PodConfig = kubeletconfig.NewPodConfig(&events, deps.PodStartupLatencyTracker)
	// A kubelet that knows of no source takes every pod on its disk for an orphan.
	updates := deps.PodConfig.Channel(ctx, kubetypes.ApiserverSource)

	// Only a volume plugin is shown the kubelet's cache.
	whenMade(deps, func(host volume.VolumeHost) {
		events.EventRecorderLogger = deps.Recorder
		logger, node := klog.FromContext(ctx), types.NodeName(s.HostnameOverride)
		if s.StaticPodPath != "" {
			kubeletconfig.NewSourceFile(logger, s.StaticPodPath, node, s.FileCheckFrequency.Duration, deps.PodConfig.Channel(ctx, kubetypes.FileSource))
		}
		if s.StaticPodURL != "" {
			kubeletconfig.NewSourceURL(logger, s.StaticPodURL, s.StaticPodURLHeader, node, s.HTTPCheckFrequency.Duration, deps.PodConfig.Channel(ctx, kubetypes.HTTPSource))
		}
		kubeletconfig.NewSourceApiserver(logger, deps.KubeClient, node, func() bool {
			return wait.PollUntilContextCancel(ctx, 20*time.Millisecond, true, func(context.Context) (bool, error) {
				_, err := host.GetNodeLabels()
				room, _ := host.GetNodeAllocatable()
				return err == nil && len(room) > 0, nil
			}) == nil
		}, updates)
	})
}

// whenMade has the kubelet call back as it sets up its volume plugins. By then it has
// filled in the rest of deps, and it does not run yet.
func whenMade(deps *kubelet.Dependencies, call func(volume.VolumeHost)) {
	// This plugin is wrapped already, and has no other interface that a wrapper would hide.
	i := slices.IndexFunc(deps.VolumePlugins, func(p volume.VolumePlugin) bool { return p.GetPluginName() == "kubernetes.io/nfs" })
	deps.VolumePlugins[i] = onInit{deps.VolumePlugins[i], call}
}

type onInit struct {
	volume.VolumePlugin
	call func(volume.VolumeHost)
}

func (p onInit) Init(host volume.VolumeHost) error {
	p.call(host)
	return p.VolumePlugin.Init(host)
}
