package config

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// Device lends pods a device of the host's, or a folder of them, with no CDI spec.
type Device struct {
	// Path is a device file or a folder in /dev, such as /dev/infiniband. A container
	// finds it at the same path.
	Path string `json:"path"`
	// Name makes it the node's resource kelp/NAME. The default is the last part of the path.
	Name string `json:"name,omitempty"`
	// Count is how many containers on a node may have it at once, up to 1000. The default is 256.
	Count int `json:"count,omitempty"`
}

const (
	defaultDeviceCount, maxDeviceCount = 256, 1000
	// WholeDevice is the name of the one CDI device of a Device's kind.
	WholeDevice = "all"
	// UnitSeparator comes before the number in each of a Device's units. No CDI name has it.
	UnitSeparator = "#"
)

var isResourceName = pattern(`^[A-Za-z]([\w-]{0,61}[A-Za-z0-9])?$`)

func (d Device) name() string { return cmp.Or(d.Name, filepath.Base(d.Path)) }

// Resource is the name by which a container asks for the device, and its kind in CDI.
func (d Device) Resource() string { return "kelp/" + d.name() }

// DeviceUnits names, as RESOURCE=ID, each unit that the node has of a device.
func (c *Config) DeviceUnits() []string {
	units := slices.Clone(c.CDI.Devices)
	for _, d := range c.Devices {
		for i := range cmp.Or(d.Count, defaultDeviceCount) {
			units = append(units, fmt.Sprint(d.Resource(), "=", WholeDevice, UnitSeparator, i))
		}
	}
	return units
}

func (c *Config) validateDevices() error {
	if len(c.Devices) > maxDevices {
		return tooMany("devices", len(c.Devices), maxDevices)
	}
	var errs []error
	for i, d := range c.Devices {
		switch field := fmt.Sprintf("devices[%d]", i); {
		case !strings.HasPrefix(filepath.Clean(d.Path), "/dev/"):
			errs = append(errs, fieldErrorf(field+".path", "%q is not below /dev", d.Path))
		case !isResourceName(d.name()):
			errs = append(errs, fieldErrorf(field+".name", "%q cannot name a resource; give a name of up to 63 letters, digits and inner hyphens that starts with a letter", d.name()))
		case d.Count < 0 || d.Count > maxDeviceCount:
			errs = append(errs, fieldErrorf(field+".count", "%d is not from 1 to %d", d.Count, maxDeviceCount))
		case slices.ContainsFunc(c.Devices[:i], func(other Device) bool { return other.name() == d.name() }),
			slices.ContainsFunc(c.CDI.Devices, func(name string) bool { return strings.HasPrefix(name, d.Resource()+"=") }):
			errs = append(errs, fieldErrorf(field+".name", "another device is the resource %s too", d.Resource()))
		}
	}
	return errors.Join(errs...)
}
