// Package kubelet configures upstream's kubelet, and holds every place where kelp
// stands in for a part of it.
package kubelet

import (
	"context"
	"fmt"
	"maps"
	"strings"

	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	cliflag "k8s.io/component-base/cli/flag"
	logsapi "k8s.io/component-base/logs/api/v1"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"
	"k8s.io/kubernetes/cmd/kubelet/app"
	"k8s.io/kubernetes/cmd/kubelet/app/options"
	"k8s.io/kubernetes/pkg/kubelet"
	kubeletscheme "k8s.io/kubernetes/pkg/kubelet/apis/config/scheme"

	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/node/component"
	"kelp/internal/node/runtime/pidlimit"
)

func kubeletConfig(n *plan.Node) *kubeletv1beta1.KubeletConfiguration {
	return &kubeletv1beta1.KubeletConfiguration{
		TypeMeta:                 metav1.TypeMeta{APIVersion: kubeletv1beta1.SchemeGroupVersion.String(), Kind: "KubeletConfiguration"},
		FeatureGates:             n.Config.FeatureGates,
		ContainerRuntimeEndpoint: "unix://" + nodefs.ContainerdSocket,
		ClusterDomain:            nodefs.ClusterDomain,
		ClusterDNS:               []string{n.Addresses.IPv4.DNSService().String()},
		VolumePluginDir:          nodefs.FlexVolumes,
		RegisterWithTaints:       Taints(n.Config.SettingsOf(0)),
		SerializeImagePulls:      new(false),
		MaxParallelImagePulls:    new(int32(4)),
		// A pod takes several requests, and the default of 50 a second would hold many back.
		KubeAPIQPS:   new(int32(200)),
		KubeAPIBurst: 400,

		// This version's defaults refuse anonymous requests and ask the API
		// server to authorize the rest.
		Authentication:    kubeletv1beta1.KubeletAuthentication{X509: kubeletv1beta1.KubeletX509Authentication{ClientCAFile: nodefs.CACert}},
		TLSCertFile:       nodefs.KubeletServer.File(),
		TLSPrivateKeyFile: nodefs.KubeletServer.File(),
		Port:              nodefs.KubeletPort,

		// The node may have no cgroups of its own, and has no say in the host's swap.
		CgroupsPerQOS:          new(false),
		EnforceNodeAllocatable: []string{"none"},
		FailCgroupV1:           new(false),
		FailSwapOn:             new(false),
		// Upstream sets no limit, but a node has only its user's processes to give.
		PodPidsLimit: new(pidlimit.Default(n)),
		// Only the host's root may lower it.
		OOMScoreAdj: new(int32(0)),
		// There is no iptables, and pod links are routed.
		MakeIPTablesUtilChains: new(false),
		HairpinMode:            kubeletv1beta1.HairpinNone,

		// The disk is the user's and may be nearly full of other things: go by
		// the bytes left, not by their share. An image that was loaded cannot
		// be pulled again, so none is collected before the disk is that full.
		EvictionHard:                map[string]string{"memory.available": "100Mi", "nodefs.available": "256Mi", "imagefs.available": "256Mi"},
		ImageGCHighThresholdPercent: new(int32(100)),
	}
}

// Taints returns a node's taints as the API has them.
func Taints(s config.NodeSettings) (taints []corev1.Taint) {
	for _, t := range s.Taints {
		taints = append(taints, corev1.Taint{Key: t.Key, Value: t.Value, Effect: corev1.TaintEffect(t.Effect)})
	}
	return taints
}

func kubeletFlags(n *plan.Node) config.Flags {
	var addresses []string
	for _, family := range n.Addresses.Families() {
		addresses = append(addresses, family.Node(n.Index).String())
	}
	return config.Flags{
		"kubeconfig":        nodefs.Kubeconfig(nodefs.Kubelet),
		"root-dir":          nodefs.KubeletRoot,
		"hostname-override": n.Name,
		"node-ip":           strings.Join(addresses, ","),
	}.With(n.Config.Kubelet.Flags)
}

// Settings resolves the kubelet's settings: upstream's defaults, kelp's
// configuration, the user's drop-in, and last the flags.
func Settings(n *plan.Node) (*options.KubeletServer, error) {
	versioned, err := component.Patch(withCgroups(kubeletConfig(n), n), "kubelet", n.Config.Kubelet.Config)
	if err != nil {
		return nil, err
	}
	scheme, _, err := kubeletscheme.NewSchemeAndCodecs()
	if err != nil {
		return nil, err
	}
	scheme.Default(versioned)
	s := &options.KubeletServer{KubeletFlags: *options.NewKubeletFlags()}
	if err := scheme.Convert(versioned, &s.KubeletConfiguration, nil); err != nil {
		return nil, fmt.Errorf("kubelet.config: %w", err)
	}
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.SetNormalizeFunc(cliflag.WordSepNormalizeFunc)
	s.AddFlags(flags)
	// The first node labels those of its own host, with labels that no kubelet may set too.
	if n.Role.HasJoined() && !n.Role.IsSibling() {
		maps.Copy(s.NodeLabels, n.Config.SettingsOf(0).Labels)
	}
	return s, component.SetFlags(flags, "kubelet", kubeletFlags(n))
}

// New checks the kubelet's settings, and returns the function that runs it.
func New(ctx context.Context, n *plan.Node) (run func(context.Context) error, err error) {
	s, err := Settings(n)
	if err != nil {
		return nil, err
	}
	gates := utilfeature.DefaultMutableFeatureGate
	if err := gates.SetFromMap(s.FeatureGates); err != nil {
		return nil, fmt.Errorf("kubelet.config.featureGates: %w", err)
	}
	if err := logsapi.ValidateAndApply(&s.Logging, gates); err != nil {
		return nil, fmt.Errorf("kubelet.config.logging: %w", err)
	}
	if err := options.ValidateKubeletServer(s); err != nil {
		return nil, fmt.Errorf("kubelet: %w", err)
	}
	if err := healCheckpoints(s.RootDirectory); err != nil {
		return nil, err
	}
	if err := pidlimit.Store(n, s.PodPidsLimit); err != nil {
		return nil, err
	}
	deps, err := app.UnsecuredDependencies(ctx, s, gates)
	if err != nil {
		return nil, fmt.Errorf("kubelet: %w", err)
	}
	standIn(ctx, n, s, deps)
	gates.AddMetrics()
	return func(ctx context.Context) error { return app.Run(ctx, s, deps, gates) }, nil
}

// standIn puts kelp's parts among the kubelet's dependencies.
func standIn(ctx context.Context, n *plan.Node, s *options.KubeletServer, deps *kubelet.Dependencies) {
	deps.CAdvisorInterface = withAllowance(newMachine(s.RootDirectory), n.Allowance)

	deps.VolumePlugins = spareUserMounts(refuseUnusableVolumes(deps.VolumePlugins), len(n.Config.Mounts) > 0 || n.SharedFolderID != "")
	deps.VolumePlugins = omitDiskFigures(deps.VolumePlugins)
	deps.VolumePlugins = explainMissingIDs(deps.VolumePlugins, n)
	deps.VolumePlugins = shiftUpdates(shiftFSGroups(deps.VolumePlugins, n.SingleID()))
	watchPodsPromptly(ctx, s, deps)
	finishStreams(deps)

	// This comes first, since it may replace the pods' manager that the others wrap.
	useCgroups(s, deps, n)
	if len(n.Cgroups) == 0 {
		allowResize(deps)
	}
	listContainers(deps, n)
	offerDevices(deps, n.Config.DeviceUnits())
	mountPromptly(deps)
	describeIsolatedPods(deps)
	prepareForShutdown(deps)
}
