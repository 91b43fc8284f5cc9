package gvisor

import (
	"os"
	"path/filepath"

	"github.com/pelletier/go-toml/v2"

	"kelp/internal/contract/nodefs"
)

// flags are runsc's, for a container that may have a block of IDs. The node's root
// cannot create a file in an ID-mapped mount.
func flags(block bool) map[string]string {
	all := map[string]string{
		"ignore-cgroups": "true",
		// runsc would ignore a pod's seccomp profile.
		"oci-seccomp": "true",
		// runsc would ignore set-ID bits, even where the pod allows them.
		"allow-suid": "true",
		// A pod's containers can then share a socket in a volume.
		"host-uds": "all",
	}
	if block {
		// runsc itself would create the file that holds the container's writes.
		all["overlay2"] = "none"
	}
	return all
}

// writeSettings writes the file that kelp-shim-gvisor hands to gVisor's shim.
func writeSettings(bundle string, flags map[string]string) error {
	data, err := toml.Marshal(map[string]any{"binary_name": nodefs.Bin + "/runsc", "runsc_config": flags})
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(bundle, "runsc.toml"), data, 0o600)
}
