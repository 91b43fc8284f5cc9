package config

// WithLive returns c with the settings of from that a running cluster can
// change. This is the one list of them. To add one, name it here, and act on it
// in a part that follows plan.Settings.
func (c Config) WithLive(from Config) Config {
	c.Network.PublishAddress = from.Network.PublishAddress
	c.Network.PublishToAllUsers = from.Network.PublishToAllUsers
	c.Network.PortMappings = from.Network.PortMappings
	c.Network.HostLoopbackPorts = from.Network.HostLoopbackPorts
	c.Network.DenyEgress = from.Network.DenyEgress
	c.Network.AllowEgress = from.Network.AllowEgress
	c.Images = from.Images
	c.Registry = from.Registry
	c.Manifests = from.Manifests
	c.Snapshots = from.Snapshots
	return c
}

// Live returns only the settings that a running cluster can change.
func (c Config) Live() Config { return Config{}.WithLive(c) }

// Fixed returns only the settings that need a restart.
func (c Config) Fixed() Config { return c.WithLive(Config{}) }
