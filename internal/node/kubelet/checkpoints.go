package kubelet

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"k8s.io/klog/v2"
)

// checkpoints match the files of JSON, in the kubelet's folder, that it makes
// anew from the API and the runtime if they are missing. Its records of image
// pulls are not among them: a damaged one makes it check a pod's credentials
// again, and a missing one would not.
var checkpoints = []string{"*_state", "device-plugins/kubelet_internal_checkpoint", "pods/*/" + podIDsFile}

// podIDsFile may be empty but not missing: a pod keeps its block of IDs for as
// long as the file exists.
const podIDsFile = "userns"

// healCheckpoints discards the checkpoints that are empty or cut short, with
// which the kubelet would refuse to start.
func healCheckpoints(kubeletRoot string) error {
	for _, pattern := range checkpoints {
		names, _ := fs.Glob(os.DirFS(kubeletRoot), pattern) // The patterns are well-formed.
		for _, name := range names {
			path := filepath.Join(kubeletRoot, name)
			data, err := os.ReadFile(path)
			if err != nil || json.Valid(data) {
				continue
			}
			klog.InfoS("Discarding a damaged checkpoint, which the kubelet makes anew", "path", path)
			if filepath.Base(path) == podIDsFile {
				err = os.Truncate(path, 0)
			} else {
				err = os.Remove(path)
			}
			if err != nil {
				return fmt.Errorf("discard the kubelet's damaged checkpoint: %w", err)
			}
		}
	}
	return nil
}
