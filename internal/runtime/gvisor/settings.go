package gvisor

import (
	"os"
	"path/filepath"

	"github.com/pelletier/go-toml/v2"

	"kelp/internal/layout"
)

// flags are runsc's, for a container that may have a block of IDs, and may have
// it only through its sandbox. The node's root cannot create a file in an
// ID-mapped mount, and a socket that it made elsewhere would not be the pod's.
func flags(block, inherited bool) map[string]string {
	all := map[string]string{
		"ignore-cgroups": "true",
		// runsc would ignore a pod's seccomp profile.
		"oci-seccomp": "true",
		// A pod's containers can then share a socket in a volume.
		"host-uds": "all",
	}
	if block {
		// runsc itself would create the file that holds the container's writes.
		all["overlay2"] = "none"
	}
	if inherited {
		// The gofer, which has no mappings, would create the sockets.
		all["host-uds"] = "open"
	}
	return all
}

// writeSettings writes the file that kelp-shim-gvisor hands to gVisor's shim.
func writeSettings(bundle string, flags map[string]string) error {
	data, err := toml.Marshal(map[string]any{"binary_name": layout.Bin + "/runsc", "runsc_config": flags})
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(bundle, "runsc.toml"), data, 0o600)
}
