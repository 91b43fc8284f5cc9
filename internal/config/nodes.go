package config

import "errors"

// MaxNodes bounds Config.Nodes. Other hosts can join until the pod range is used up.
const MaxNodes = 32

func (c *Config) validateNodes() error {
	var errs []error
	if c.Nodes < 0 || c.Nodes > MaxNodes {
		errs = append(errs, fieldErrorf("nodes", "%d is not from 1 to %d", c.Nodes, MaxNodes))
	}
	if a := c.AdvertiseAddress; a.IsValid() && (a.Zone() != "" || a.Is4In6() || (!a.IsGlobalUnicast() && a.String() != "127.0.0.1")) {
		errs = append(errs, fieldErrorf("advertiseAddress", "%s is not an address at which other hosts can reach this one; give one of the host's own, or 127.0.0.1 for nodes on this host alone", a))
	}
	return errors.Join(errs...)
}
