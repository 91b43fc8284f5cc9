package config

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

func (c *Config) validateRuntime() error {
	if c.Runtime != "" && c.Runtime != Runc && c.Runtime != Crun {
		return fieldErrorf("runtime", "is %s or %s, not %q; a pod gets gVisor with runtimeClassName: gvisor", Runc, Crun, c.Runtime)
	}
	return nil
}
