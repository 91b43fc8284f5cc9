package config

// The values of Config.Runtime.
const (
	Runc = "runc"
	Crun = "crun"
)

// Sysctls says what happens to a pod that asks for a sysctl that a rootless node
// cannot set.
type Sysctls struct {
	// DropUnsupported removes such a sysctl from a new pod, and warns the client. A
	// sysctl that the node could set, but that the kubelet does not allow, still fails
	// the pod.
	DropUnsupported bool `json:"dropUnsupported,omitempty"`
}

func (c *Config) validateRuntime() error {
	if c.Runtime != "" && c.Runtime != Runc && c.Runtime != Crun {
		return fieldErrorf("runtime", "is %s or %s, not %q; a pod gets gVisor with runtimeClassName: gvisor", Runc, Crun, c.Runtime)
	}
	return nil
}
