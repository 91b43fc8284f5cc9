package config

import (
	"errors"
	"fmt"
	"slices"
)

// The values of Config.Runtime.
const (
	Runc = "runc"
	Crun = "crun"
)

// Sysctls says what becomes of a pod's sysctl that cannot be set here.
type Sysctls struct {
	// DropUnsupported removes it from a new pod, with a warning to the client. One
	// that could be set, but that the kubelet does not allow, still fails.
	DropUnsupported bool `json:"dropUnsupported,omitempty"`
}

// CDI lends host devices to pods, by their Container Device Interface specs.
type CDI struct {
	// Devices are up to 256, named VENDOR/CLASS=NAME as in their specs. Each is one
	// unit of the node's resource VENDOR/CLASS; no device plugin is needed.
	Devices []string `json:"devices,omitempty"`
	// SpecDirs are the host's folders of specs, by default /etc/cdi and
	// /var/run/cdi.
	SpecDirs []string `json:"specDirs,omitempty"`
}

const maxDevices = 256

// A device's kind has to be the name of an extended resource too.
var isDeviceName = pattern(`^[a-z0-9]([a-z0-9.-]*[a-z0-9])?/[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?=[A-Za-z0-9][\w.:-]*$`)

func (c *CDI) resolvePaths(dir, home string) {
	for i, path := range c.SpecDirs {
		c.SpecDirs[i] = resolvePath(path, dir, home)
	}
}

func (c *Config) validateSurface() error {
	errs := []error{c.GVisor.UserNamespaceAnnotation.validate()}
	if c.Runtime != "" && c.Runtime != Runc && c.Runtime != Crun {
		errs = append(errs, fieldErrorf("runtime", "is %s or %s, not %q; a pod gets gVisor with runtimeClassName: gvisor", Runc, Crun, c.Runtime))
	}
	if len(c.CDI.Devices) > maxDevices {
		return errors.Join(append(errs, fieldErrorf("cdi.devices", "has %d entries, and the limit is %d", len(c.CDI.Devices), maxDevices))...)
	}
	for i, name := range c.CDI.Devices {
		switch path := fmt.Sprintf("cdi.devices[%d]", i); {
		case !isDeviceName(name):
			errs = append(errs, fieldErrorf(path, "%q is not VENDOR/CLASS=NAME, such as nvidia.com/gpu=0", name))
		case slices.Contains(c.CDI.Devices[:i], name):
			errs = append(errs, fieldErrorf(path, "%s is listed twice", name))
		}
	}
	if i := slices.Index(c.CDI.SpecDirs, ""); i >= 0 {
		errs = append(errs, fieldErrorf(fmt.Sprintf("cdi.specDirs[%d]", i), "is empty"))
	}
	return errors.Join(errs...)
}
