package admission

import (
	"context"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apiserver/pkg/admission"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/apiserver/pkg/warning"
	"k8s.io/kubernetes/pkg/apis/core"
	conversions "k8s.io/kubernetes/pkg/apis/core/v1"
	podregistry "k8s.io/kubernetes/pkg/registry/core/pod"
	"sigs.k8s.io/yaml"

	"kelp/internal/contract/config"
	"kelp/test/testns"
)

// The sysctls are tried in namespaces.
func TestMain(m *testing.M) {
	testns.Enter()
	m.Run()
}

type warnings []string

func (w *warnings) AddWarning(_, text string) { *w = append(*w, text) }

func parsePod(t *testing.T, text string) *core.Pod {
	t.Helper()
	var external corev1.Pod
	var pod core.Pod
	if err := yaml.UnmarshalStrict([]byte(text), &external); err != nil {
		t.Fatal(err)
	}
	if err := conversions.Convert_v1_Pod_To_core_Pod(&external, &pod, nil); err != nil {
		t.Fatal(err)
	}
	return &pod
}

// submit takes a request through the plugin, in the API server's order.
func submit(t *testing.T, cfg config.Config, operation admission.Operation, subresource string, object runtime.Object) (warnings, error) {
	t.Helper()
	options := &genericoptions.AdmissionOptions{Plugins: admission.NewPlugins(), RecommendedPluginOrder: []string{"MutatingAdmissionWebhook"}}
	Register(options, cfg)
	if order := options.RecommendedPluginOrder; order[len(order)-1] != pluginName {
		t.Fatalf("the plugins' order is %q", order)
	}
	plugin, err := options.Plugins.InitPlugin(pluginName, nil, admission.PluginInitializers{})
	if err != nil {
		t.Fatal(err)
	}
	var got warnings
	ctx, chain := warning.WithWarningRecorder(context.Background(), &got), admission.NewChainHandler(plugin)
	a := admission.NewAttributesRecord(object, nil, schema.GroupVersionKind{}, "default", "pod",
		corev1.SchemeGroupVersion.WithResource("pods"), subresource, operation, nil, false, nil)
	if err := chain.Admit(ctx, a, nil); err != nil {
		return got, err
	}
	if pod, ok := object.(*core.Pod); ok && operation == admission.Create {
		podregistry.Strategy.PrepareForCreate(t.Context(), pod) // Its own warnings go nowhere.
	}
	err = chain.Validate(ctx, a, nil)
	return got, err
}

func wantVerdict(t *testing.T, err error, refusal string) {
	t.Helper()
	if refusal == "" && err != nil {
		t.Errorf("refused: %v", err)
	} else if refusal != "" && (!apierrors.IsForbidden(err) || !strings.Contains(err.Error(), refusal)) {
		t.Errorf("got %v, want it forbidden with %q", err, refusal)
	}
}

const (
	confined   = "securityContext: {appArmorProfile: {type: RuntimeDefault}}"
	unconfined = "securityContext: {appArmorProfile: {type: Unconfined}}"
)

func TestWhichPodsAreRefused(t *testing.T) {
	const appArmor, hugePages = `container "b" asks for an AppArmor profile`, "huge pages (hugepages-2Mi)"
	annotated := func(profile string) string {
		return "metadata: {annotations: {container.apparmor.security.beta.kubernetes.io/b: " + profile + "}}\nspec: {containers: [{name: b}]}"
	}
	for _, c := range []struct{ name, pod, refusal string }{
		{"a plain pod", "spec: {containers: [{name: a, resources: {limits: {memory: 1Gi}}}], volumes: [{name: v, emptyDir: {medium: Memory}}]}", ""},

		{"AppArmor for the pod", "spec: {" + confined + ", containers: [{name: b}]}", appArmor},
		{"AppArmor for the second container", "spec: {containers: [{name: a}, {name: b, " + confined + "}]}", appArmor},
		{"AppArmor for an init container", "spec: {initContainers: [{name: b, " + confined + "}], containers: [{name: a}]}", appArmor},
		{"a profile of the host's", "spec: {containers: [{name: b, securityContext: {appArmorProfile: {type: Localhost, localhostProfile: x}}}]}", appArmor},
		{"AppArmor by the old annotation", annotated("runtime/default"), appArmor},
		{"unconfined by the old annotation", annotated("unconfined"), ""},
		{"an unconfined pod", "spec: {" + unconfined + ", containers: [{name: a}]}", ""},
		{"a confined container in an unconfined pod", "spec: {" + unconfined + ", containers: [{name: b, " + confined + "}]}", appArmor},
		{"a confined pod whose only container is not", "spec: {" + confined + ", containers: [{name: a, " + unconfined + "}]}", ""},
		{"a confined pod with one container that is not", "spec: {" + confined + ", containers: [{name: a, " + unconfined + "}, {name: b, securityContext: {}}]}", appArmor},

		{"huge pages as a limit", "spec: {containers: [{name: a}, {name: b, resources: {limits: {hugepages-2Mi: 2Mi}}}]}", hugePages},
		{"huge pages as a request", "spec: {containers: [{name: a, resources: {requests: {hugepages-2Mi: 2Mi}}}]}", hugePages},
		{"huge pages for an init container", "spec: {initContainers: [{name: a, resources: {limits: {hugepages-2Mi: 2Mi}}}]}", hugePages},
		{"huge pages for the pod", "spec: {resources: {limits: {hugepages-2Mi: 2Mi}}}", hugePages},
		{"zero huge pages", "spec: {containers: [{name: a, resources: {limits: {hugepages-2Mi: 0}}}]}", ""},
		{"a volume of huge pages", "spec: {volumes: [{name: v, emptyDir: {medium: HugePages}}]}", "huge pages (volume v)"},
		{"a volume of huge pages of one size", "spec: {volumes: [{name: a, hostPath: {path: /}}, {name: v, emptyDir: {medium: HugePages-1Gi}}]}", "huge pages (volume v)"},
	} {
		t.Run(c.name, func(t *testing.T) {
			warned, err := submit(t, config.Config{}, admission.Create, "", parsePod(t, c.pod))
			if wantVerdict(t, err, c.refusal); len(warned) > 0 {
				t.Errorf("warned: %q", warned)
			}
		})
	}
}

func TestOneRefusalNamesEveryCause(t *testing.T) {
	_, err := submit(t, config.Config{}, admission.Create, "", parsePod(t, "spec: {containers: [{name: a, "+confined+", resources: {limits: {hugepages-1Gi: 1Gi}}}]}"))
	wantVerdict(t, err, "AppArmor")
	wantVerdict(t, err, "huge pages")
}

func TestWhichLaterRequestsAreRefused(t *testing.T) {
	var dropping config.Config
	dropping.Sysctls.DropUnsupported = true
	// An update may not change the sysctls, and a pod that exists must stay free to end.
	const stored = "spec: {securityContext: {sysctls: [{name: vm.absent, value: '1'}]}, containers: [{name: a, " + confined + "}]"
	for _, c := range []struct{ name, subresource, pod, refusal string }{
		{"an update", "", stored + "}", ""},
		{"a status", "status", stored + "}", ""},
		{"an ephemeral container", "ephemeralcontainers", "spec: {ephemeralContainers: [{name: debug}]}", ""},
		{"an ephemeral container with AppArmor", "ephemeralcontainers", "spec: {ephemeralContainers: [{name: debug, " + confined + "}]}", `container "debug" asks for an AppArmor profile`},
	} {
		t.Run(c.name, func(t *testing.T) {
			warned, err := submit(t, dropping, admission.Update, c.subresource, parsePod(t, c.pod))
			if wantVerdict(t, err, c.refusal); len(warned) > 0 {
				t.Errorf("warned: %q", warned)
			}
		})
	}
	_, err := submit(t, dropping, admission.Create, "binding", &core.Binding{})
	wantVerdict(t, err, "")
}

func TestTheUserNamespaceAnnotation(t *testing.T) {
	const gvisor, off = "runtimeClassName: gvisor", "gvisor.userNamespaceAnnotation.enabled is not set"
	for _, c := range []struct {
		name, value, spec string
		enabled           bool
		refusal, warning  string
	}{
		{"switched on", "true", gvisor, true, "", ""},
		{"switched off", "true", gvisor, false, off, ""},
		{"switched off, with hostUsers", "true", gvisor + ", hostUsers: true", false, off, ""},
		{"switched off, in a pod that has a user namespace anyway", "true", gvisor + ", hostUsers: false", false, "", ""},
		{"false", "false", gvisor, false, "", ""},
		{"misspelt", "True", gvisor, true, "", `unless its value is "true"`},
		{"empty", "", gvisor, true, "", `unless its value is "true"`},
		{"with no runtime class", "true", "", true, "", "without runtimeClassName: gvisor"},
		{"with a class whose handler only the node knows", "true", "runtimeClassName: sandboxed", false, "", ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			var cfg config.Config
			cfg.GVisor.UserNamespaceAnnotation.Enabled = c.enabled
			pod := parsePod(t, "spec: {"+c.spec+"}")
			pod.Annotations = map[string]string{config.UserNamespaceAnnotation: c.value}
			warned, err := submit(t, cfg, admission.Create, "", pod)
			wantVerdict(t, err, c.refusal)
			if text := strings.Join(warned, "\n"); (text == "") != (c.warning == "") || !strings.Contains(text, c.warning) {
				t.Errorf("warned %q, want %q", warned, c.warning)
			}
		})
	}
}

func TestWhichSysctlsAreDropped(t *testing.T) {
	good, bad, hosts := core.Sysctl{Name: "net.core.somaxconn", Value: "777"}, core.Sysctl{Name: "net.core.somaxconn", Value: "many"}, core.Sysctl{Name: "vm.absent", Value: "1"}
	type list = []core.Sysctl
	for _, c := range []struct {
		name, spec  string
		drop        bool
		asked, kept list
		warning     string
	}{
		{"none by default", "", false, list{good, hosts}, list{good, hosts}, ""},
		{"none that can be set", "", true, list{good}, list{good}, ""},
		{"one of the whole host", "", true, list{hosts, good}, list{good}, `dropped the sysctl "vm.absent": it belongs to the whole host`},
		{"one with a bad value", "", true, list{bad}, nil, `refuses the value "many"`},
		{"all under gVisor", "runtimeClassName: gvisor", true, list{good}, nil, "gVisor"},
		{"none past the limit of trials", "", true, slices.Repeat(list{hosts}, maxSysctls+1), list{hosts}, "whole host"},
	} {
		t.Run(c.name, func(t *testing.T) {
			var cfg config.Config
			cfg.Sysctls.DropUnsupported = c.drop
			pod := parsePod(t, "spec: {"+c.spec+"}")
			pod.Spec.SecurityContext = &core.PodSecurityContext{Sysctls: slices.Clone(c.asked)}
			warned, err := submit(t, cfg, admission.Create, "", pod)
			wantVerdict(t, err, "")
			if kept := pod.Spec.SecurityContext.Sysctls; !slices.Equal(kept, c.kept) {
				t.Errorf("kept %v, want %v", kept, c.kept)
			}
			if len(warned) != len(c.asked)-len(c.kept) || !strings.Contains(strings.Join(warned, "\n"), c.warning) {
				t.Errorf("warned %q, want %q for each", warned, c.warning)
			}
		})
	}
}
