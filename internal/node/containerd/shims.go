package containerd

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/pkg/shim"

	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
)

// linkShims puts each handler's shim on PATH under its conventional name.
// Upstream records runtime_path only for the container that started a shim;
// after a restart it looks the others' shim up by name, or else forgets them.
func linkShims(n *plan.Node) error {
	const dir = nodefs.Run + "/shims"
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	for _, handler := range runtimes(n) {
		h := handler.(table)
		err := os.Symlink(h["runtime_path"].(string), filepath.Join(dir, shim.BinaryName(h["runtime_type"].(string))))
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	return os.Setenv("PATH", os.Getenv("PATH")+":"+dir)
}
