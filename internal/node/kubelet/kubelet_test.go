package kubelet

import (
	"maps"
	"reflect"
	"slices"
	"testing"

	utilfeature "k8s.io/apiserver/pkg/util/feature"
	"k8s.io/kubernetes/cmd/kubelet/app"
	"k8s.io/kubernetes/cmd/kubelet/app/options"
	"k8s.io/kubernetes/pkg/kubelet"
	"k8s.io/kubernetes/pkg/kubelet/cm"
	"k8s.io/kubernetes/pkg/util/oom"
	"k8s.io/kubernetes/pkg/volume"

	"kelp/internal/contract/config"
	"kelp/internal/contract/plan"
	"kelp/internal/sys/cgroup"
)

func upstreamPlugins(t *testing.T) []volume.VolumePlugin {
	t.Helper()
	plugins, err := app.ProbeVolumePlugins(t.Context(), utilfeature.DefaultFeatureGate)
	if err != nil {
		t.Fatal(err)
	}
	return plugins
}

// withStandIns returns the dependencies of a node that needs every stand-in for a volume plugin.
func withStandIns(t *testing.T, controllers ...string) *kubelet.Dependencies {
	t.Helper()
	n := &plan.Node{}
	n.UIDs, n.GIDs, n.Cgroups, n.Config.Mounts = 65537, 65537, controllers, []config.Mount{{}}
	deps := &kubelet.Dependencies{VolumePlugins: upstreamPlugins(t), OOMAdjuster: oom.NewFakeOOMAdjuster(), ContainerManager: cm.NewStubContainerManager()}
	standIn(t.Context(), n, &options.KubeletServer{}, deps)
	return deps
}

// A stand-in finds its plugin by name, and would pass over one with another.
func TestEachVolumePluginIsWrappedOrKnownToNeedNothing(t *testing.T) {
	want := map[string]bool{
		"kubernetes.io/configmap": true, "kubernetes.io/downward-api": true, "kubernetes.io/projected": true, "kubernetes.io/secret": true,
		"kubernetes.io/csi": true, "kubernetes.io/local-volume": true, "kubernetes.io/fc": true, "kubernetes.io/iscsi": true, "kubernetes.io/nfs": true,
		"kubernetes.io/empty-dir": false, "kubernetes.io/git-repo": false, "kubernetes.io/host-path": false, "kubernetes.io/image": false,
	}
	deps, wrapped := withStandIns(t), map[string]bool{}
	for i, upstream := range upstreamPlugins(t) {
		wrapped[upstream.GetPluginName()] = reflect.TypeOf(deps.VolumePlugins[i]) != reflect.TypeOf(upstream)
	}
	if !maps.Equal(wrapped, want) {
		t.Errorf("these plugins are wrapped:\n%v\nwant:\n%v\nSee whether a new one can work without root, whether its fsGroup can reach the user's files, "+
			"and which kind it is in runtime/podusers/volumes.go", wrapped, want)
	}
	if deps.PodConfig == nil {
		t.Error("watchPodsPromptly has found no plugin to learn of the kubelet's cache from")
	}
}

// The kubelet asks a plugin for further interfaces, and does without those that it lacks.
func TestAWrapperHidesNoMethodOfItsPlugin(t *testing.T) {
	deps := withStandIns(t)
	for i, upstream := range upstreamPlugins(t) {
		if unusable[upstream.GetPluginName()] != "" {
			continue
		}
		for method := range reflect.TypeOf(upstream).Methods() {
			if _, ok := reflect.TypeOf(deps.VolumePlugins[i]).MethodByName(method.Name); !ok {
				t.Errorf("the wrappers of %s hide its method %s; add that to the interface that they embed", upstream.GetPluginName(), method.Name)
			}
		}
	}
}

// With partial cgroups, kelp has a pods' manager of its own, which calls no other.
func TestPodsAreDescribedWhateverCgroupsTheNodeHas(t *testing.T) {
	for _, controllers := range [][]string{nil, {cgroup.Memory, cgroup.PIDs}, {cgroup.CPU, cgroup.Memory}} {
		deps := withStandIns(t, controllers...)
		for range 2 {
			if err := deps.OOMAdjuster.ApplyOOMScoreAdj(0, 0); err != nil {
				t.Fatal(err)
			}
		}
		pods := deps.ContainerManager.NewPodContainerManager()
		describing, ok := pods.(describingPods)
		if !ok {
			t.Fatalf("with %v, the pods' manager is a %T", controllers, pods)
		}
		inner := describing.PodContainerManager
		if _, twice := inner.(describingPods); twice {
			t.Errorf("with %v, the manager is wrapped twice", controllers)
		}
		if _, partial := inner.(partialPods); partial != slices.Contains(controllers, cgroup.PIDs) {
			t.Errorf("with %v, the pods' cgroups are left to a %T", controllers, inner)
		}
	}
}
