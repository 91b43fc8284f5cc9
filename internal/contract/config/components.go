package config

import (
	"errors"
	"maps"
	"slices"
	"strings"
)

// Flags are the component's command-line flags, named without the leading dashes.
// They override the flags that kelp sets.
type Flags map[string]string

// With returns f with the flags of other laid over it.
func (f Flags) With(other Flags) Flags {
	merged := Flags{}
	maps.Copy(merged, f)
	maps.Copy(merged, other)
	return merged
}

// Component passes settings through to an upstream component.
type Component struct {
	Flags Flags `json:"flags,omitempty"`
}

// APIServer configures kube-apiserver.
type APIServer struct {
	// Port is the API's port on the host. By default kelp picks a free port from 20000
	// to 29999, and keeps it.
	Port uint16 `json:"port,omitempty"`
	// Names are extra DNS names and addresses for the API's serving certificate.
	Names []string `json:"names,omitempty"`
	// Flags are the API server's command-line flags, named without the leading dashes.
	// They override the flags that kelp sets, except that enable-admission-plugins
	// adds plugins and leaves NodeRestriction on.
	Flags Flags `json:"flags,omitempty"`
}

// Kubelet configures the kubelet.
type Kubelet struct {
	Flags Flags `json:"flags,omitempty"`
	// Config holds fields of upstream's KubeletConfiguration, which override
	// those that kelp sets.
	Config map[string]any `json:"config,omitempty"`
}

// KubeProxy configures kube-proxy.
type KubeProxy struct {
	// Config holds fields of upstream's KubeProxyConfiguration, which override
	// those that kelp sets.
	Config map[string]any `json:"config,omitempty"`
}

var (
	isFlagName = pattern(`^[a-z0-9][a-z0-9_-]*$`)
	isGateName = pattern(`^[A-Za-z][A-Za-z0-9]*$`)
	isCertName = pattern(`^(\*\.)?[A-Za-z0-9:][A-Za-z0-9.:_-]{0,252}$`)
)

func (c *Config) validateComponents() error {
	errs := []error{
		c.APIServer.Flags.validate("apiServer.flags"),
		c.ControllerManager.Flags.validate("controllerManager.flags"),
		c.Scheduler.Flags.validate("scheduler.flags"),
		c.Kubelet.Flags.validate("kubelet.flags"),
	}
	for _, name := range slices.Sorted(maps.Keys(c.FeatureGates)) {
		if !isGateName(name) {
			errs = append(errs, fieldErrorf("featureGates", "%q is not the name of a feature gate", name))
		}
	}
	for _, name := range c.APIServer.Names {
		if !isCertName(name) {
			errs = append(errs, fieldErrorf("apiServer.names", "%q is neither a DNS name nor an address", name))
		}
	}
	return errors.Join(errs...)
}

func (f Flags) validate(path string) error {
	var errs []error
	for _, name := range slices.Sorted(maps.Keys(f)) {
		switch {
		case strings.HasPrefix(name, "-"):
			errs = append(errs, fieldErrorf(path+"."+name, "write the flag's name without dashes"))
		case !isFlagName(name):
			errs = append(errs, fieldErrorf(path+"."+name, "is not the name of a flag"))
		case name == "feature-gates":
			errs = append(errs, fieldErrorf(path+"."+name, "components share their feature gates; use featureGates"))
		}
	}
	return errors.Join(errs...)
}
