package config

import (
	"errors"
	"fmt"
	"slices"
)

// CDI gives pods devices of the host, as described by Container Device Interface
// specs.
type CDI struct {
	// Devices lists up to 256 devices, each named VENDOR/CLASS=NAME as in its spec.
	// Each device adds one unit to the node's resource VENDOR/CLASS, so you need no
	// device plugin.
	Devices []string `json:"devices,omitempty"`
	// SpecDirs are the host's folders that hold the specs. The default is /etc/cdi and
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

func (c *CDI) validate() error {
	if len(c.Devices) > maxDevices {
		return tooMany("cdi.devices", len(c.Devices), maxDevices)
	}
	var errs []error
	for i, name := range c.Devices {
		switch path := fmt.Sprintf("cdi.devices[%d]", i); {
		case !isDeviceName(name):
			errs = append(errs, fieldErrorf(path, "%q is not VENDOR/CLASS=NAME, such as nvidia.com/gpu=0", name))
		case slices.Contains(c.Devices[:i], name):
			errs = append(errs, fieldErrorf(path, "%s is listed twice", name))
		}
	}
	if i := slices.Index(c.SpecDirs, ""); i >= 0 {
		errs = append(errs, fieldErrorf(fmt.Sprintf("cdi.specDirs[%d]", i), "is empty"))
	}
	return errors.Join(errs...)
}
