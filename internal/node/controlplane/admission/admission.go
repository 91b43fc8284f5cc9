// Package admission is kelp's admission plugin, which runs in the API server. It
// tells a client at once what a rootless node cannot give a pod: it refuses
// AppArmor, huge pages and isolation that is switched off, and warns of
// what will be left out.
package admission

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"k8s.io/apiserver/pkg/admission"
	genericoptions "k8s.io/apiserver/pkg/server/options"
	"k8s.io/apiserver/pkg/warning"
	podutil "k8s.io/kubernetes/pkg/api/pod"
	"k8s.io/kubernetes/pkg/apis/core"

	"kelp/internal/contract/config"
	"kelp/internal/node/runtime/sysctl"
)

// pluginName is what the API server's flags call the plugin.
const pluginName = "RootlessPods"

// Register turns the plugin on. It comes last, to see what webhooks add to a pod.
func Register(o *genericoptions.AdmissionOptions, cfg config.Config) {
	o.Plugins.Register(pluginName, func(io.Reader) (admission.Interface, error) {
		return &plugin{admission.NewHandler(admission.Create, admission.Update), cfg}, nil
	})
	o.RecommendedPluginOrder = append(slices.Clip(o.RecommendedPluginOrder), pluginName)
}

type plugin struct {
	*admission.Handler
	config config.Config
}

func podOf(a admission.Attributes) *core.Pod {
	pod, _ := a.GetObject().(*core.Pod)
	return pod
}

// Admit drops the sysctls that cannot be set, if the config says so.
func (p *plugin) Admit(ctx context.Context, a admission.Attributes, _ admission.ObjectInterfaces) error {
	if pod := podOf(a); pod != nil && a.GetOperation() == admission.Create && p.config.Sysctls.DropUnsupported {
		for _, text := range dropSysctls(pod) {
			warning.AddWarning(ctx, "", text)
		}
	}
	return nil
}

// Validate refuses a pod that no rootless node could run as it asks.
func (p *plugin) Validate(ctx context.Context, a admission.Attributes, _ admission.ObjectInterfaces) error {
	pod := podOf(a)
	var err error
	switch {
	case pod != nil && a.GetOperation() == admission.Create:
		if text := idleAnnotation(pod); text != "" {
			warning.AddWarning(ctx, "", text)
		}
		err = errors.Join(refuseAppArmor(pod), refuseHugePages(pod), p.refuseAnnotation(pod))
	case pod != nil && a.GetSubresource() == "ephemeralcontainers":
		// This is the one update that adds a container, and it can ask for no resources.
		err = refuseAppArmor(pod)
	}
	if err != nil {
		return admission.NewForbidden(a, err)
	}
	return nil
}

// class is the pod's RuntimeClass. kelp's own are named for their handlers.
func class(pod *core.Pod) string {
	if pod.Spec.RuntimeClassName == nil {
		return ""
	}
	return *pod.Spec.RuntimeClassName
}

// maxSysctls bounds the trials for one request. The node judges the rest.
const maxSysctls = 64

func dropSysctls(pod *core.Pod) (warnings []string) {
	if pod.Spec.SecurityContext == nil {
		return nil
	}
	tried := 0
	pod.Spec.SecurityContext.Sysctls = slices.DeleteFunc(pod.Spec.SecurityContext.Sysctls, func(s core.Sysctl) bool {
		if tried++; tried > maxSysctls {
			return false
		}
		cause := sysctl.Check(class(pod), s.Name, s.Value)
		if cause != nil {
			warnings = append(warnings, fmt.Sprintf("dropped the sysctl %q: %v", s.Name, cause))
		}
		return cause != nil
	})
	return warnings
}

// idleAnnotation says why a pod will not get the user namespace that its
// annotation seems to ask for, or returns "".
func idleAnnotation(pod *core.Pod) string {
	const idle = "the annotation " + config.UserNamespaceAnnotation + " has no effect "
	switch value, set := pod.Annotations[config.UserNamespaceAnnotation]; {
	case !set || value == "false":
		return ""
	case value != "true":
		return idle + `unless its value is "true"`
	case class(pod) == "":
		return idle + "without runtimeClassName: " + config.GVisorHandler
	}
	return ""
}

func (p *plugin) refuseAnnotation(pod *core.Pod) error {
	if class(pod) != config.GVisorHandler || (pod.Spec.HostUsers != nil && !*pod.Spec.HostUsers) {
		return nil
	}
	return p.config.GVisor.CheckAnnotation(pod.Annotations)
}

func refuseAppArmor(pod *core.Pod) (err error) {
	podutil.VisitContainers(&pod.Spec, podutil.AllContainers, func(c *core.Container, _ podutil.ContainerType) bool {
		var profile *core.AppArmorProfile
		if pod.Spec.SecurityContext != nil {
			profile = pod.Spec.SecurityContext.AppArmorProfile
		}
		if c.SecurityContext != nil && c.SecurityContext.AppArmorProfile != nil {
			profile = c.SecurityContext.AppArmorProfile
		}
		// By now the API server has copied the old annotations into these fields.
		if profile != nil && profile.Type != core.AppArmorProfileTypeUnconfined {
			err = fmt.Errorf("container %q asks for an AppArmor profile, and only the host's root can load one; remove appArmorProfile, or make it Unconfined", c.Name)
		}
		return err == nil
	})
	return err
}

func refuseHugePages(pod *core.Pod) error {
	const cause = "the pod asks for huge pages (%s), and a rootless node can neither reserve them nor mount hugetlbfs; use ordinary memory"
	var lists []core.ResourceList
	if r := pod.Spec.Resources; r != nil {
		lists = append(lists, r.Limits, r.Requests)
	}
	podutil.VisitContainers(&pod.Spec, podutil.AllContainers, func(c *core.Container, _ podutil.ContainerType) bool {
		lists = append(lists, c.Resources.Limits, c.Resources.Requests)
		return true
	})
	for _, list := range lists {
		for name, amount := range list {
			if strings.HasPrefix(string(name), core.ResourceHugePagesPrefix) && !amount.IsZero() {
				return fmt.Errorf(cause, name)
			}
		}
	}
	for _, v := range pod.Spec.Volumes {
		if v.EmptyDir != nil && strings.HasPrefix(string(v.EmptyDir.Medium), string(core.StorageMediumHugePages)) {
			return fmt.Errorf(cause, "volume "+v.Name)
		}
	}
	return nil
}
