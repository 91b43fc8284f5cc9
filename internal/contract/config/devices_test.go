package config

import (
	"slices"
	"strings"
	"testing"
)

func TestDevices(t *testing.T) {
	c := Config{CDI: CDI{Devices: []string{"kelp/gpu=0"}}, Devices: []Device{{Path: "/dev/kvm/", Count: 2}}}
	if got, want := c.DeviceUnits(), []string{"kelp/gpu=0", "kelp/kvm=all#0", "kelp/kvm=all#1"}; c.Validate() != nil || !slices.Equal(got, want) {
		t.Errorf("got %q and %v, want %q", got, c.Validate(), want)
	}
	for bad, field := range map[Device]string{
		{Path: "/dev"}:                     "path",
		{Path: "/dev/../etc/shadow"}:       "path",
		{Path: "/dev/vfio/1"}:              "name",
		{Path: "/dev/net/kvm"}:             "name",
		{Path: "/dev/gpu"}:                 "name",
		{Path: "/dev/knem", Count: -1}:     "count",
		{Path: "/dev/knem", Count: 100000}: "count",
	} {
		c.Devices = append(c.Devices[:1], bad)
		if err := c.Validate(); err == nil || !strings.HasPrefix(err.Error(), "devices[1]."+field) {
			t.Errorf("%+v: got %v", bad, err)
		}
	}
}
