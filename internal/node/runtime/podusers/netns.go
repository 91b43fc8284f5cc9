package podusers

import (
	"context"
	"encoding/json"
	"fmt"
	"os"

	"github.com/containerd/containerd/v2/core/sandbox"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/idblock"
	"kelp/internal/node/runtime/idmap"
)

// sandboxStore gives a pod with a small block its high IDs. containerd makes the
// pod's user namespace along with its network namespace, and can give it only
// one line of a map. It records the network namespace before it first uses it,
// which is the moment to put another in its place.
type sandboxStore struct{ sandbox.Store }

// SandboxStore returns upstream fitted for pods with small blocks.
func SandboxStore(upstream sandbox.Store) sandbox.Store { return sandboxStore{upstream} }

// Update records a change to a pod's sandbox.
func (s sandboxStore) Update(ctx context.Context, sb sandbox.Sandbox, fields ...string) (sandbox.Sandbox, error) {
	if p := podIn(ctx); p != nil && p.block.Size > 0 && p.block.Small() && !p.netnsMade {
		path, err := NetnsOf(sb)
		if err != nil {
			return sb, err
		}
		if path != "" {
			if err := replaceNetns(path, p.block); err != nil {
				return sb, err
			}
			p.netnsMade = true
		}
	}
	return s.Store.Update(ctx, sb, fields...)
}

// NetnsOf returns the path of a sandbox's network namespace, or "" if it has none
// yet. CRI's type for the record is internal, so one of another shape is an error:
// taken for "none", it would have a namespace that is in use removed.
func NetnsOf(sb sandbox.Sandbox) (string, error) {
	var saved struct{ Metadata struct{ NetNSPath *string } }
	if data := sb.Extensions["metadata"]; data != nil {
		if err := json.Unmarshal(data.GetValue(), &saved); err != nil {
			return "", fmt.Errorf("read the sandbox's metadata: %w", err)
		}
	}
	if saved.Metadata.NetNSPath == nil {
		return "", fmt.Errorf("containerd's record of the sandbox %s has no field for its network namespace", sb.ID)
	}
	return *saved.Metadata.NetNSPath, nil
}

func replaceNetns(path string, b idblock.Block) error {
	netns, err := idmap.NewNamespace(b, "net")
	if err != nil {
		return err
	}
	defer netns.Close()
	if err = unix.Unmount(path, unix.MNT_DETACH); err == nil {
		err = unix.Mount(fmt.Sprintf("/proc/self/fd/%d", netns.Fd()), path, "", unix.MS_BIND, "")
	}
	if err != nil {
		return &os.PathError{Op: "replace the network namespace", Path: path, Err: err}
	}
	return nil
}
