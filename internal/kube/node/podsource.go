package node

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
// its Node. Upstream waits for the same, but looks only once a second. It is
// left to that with static pods, which are another source.
func watchPodsPromptly(ctx context.Context, s *options.KubeletServer, deps *kubelet.Dependencies) {
	// This plugin is wrapped already, and has no other interface that a wrapper would hide.
	i := slices.IndexFunc(deps.VolumePlugins, func(p volume.VolumePlugin) bool { _, ok := p.(refusing); return ok })
	if i < 0 || s.StaticPodPath != "" || s.StaticPodURL != "" {
		return
	}
	var events struct{ record.EventRecorderLogger }
	deps.PodStartupLatencyTracker = kubeletutil.NewPodStartupLatencyTracker()
	deps.PodConfig = kubeletconfig.NewPodConfig(&events, deps.PodStartupLatencyTracker)
	// A kubelet that knows of no source takes every pod on its disk for an orphan.
	updates := deps.PodConfig.Channel(ctx, kubetypes.ApiserverSource)

	// Only a volume plugin is shown the kubelet's cache.
	deps.VolumePlugins[i] = onInit{deps.VolumePlugins[i], func(host volume.VolumeHost) {
		events.EventRecorderLogger = deps.Recorder
		kubeletconfig.NewSourceApiserver(klog.FromContext(ctx), deps.KubeClient, types.NodeName(s.HostnameOverride), func() bool {
			return wait.PollUntilContextCancel(ctx, 20*time.Millisecond, true, func(context.Context) (bool, error) {
				_, err := host.GetNodeLabels()
				return err == nil, nil
			}) == nil
		}, updates)
	}}
}

type onInit struct {
	volume.VolumePlugin
	call func(volume.VolumeHost)
}

func (p onInit) Init(host volume.VolumeHost) error {
	p.call(host)
	return p.VolumePlugin.Init(host)
}
