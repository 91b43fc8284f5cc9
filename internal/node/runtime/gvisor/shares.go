package gvisor

import (
	"context"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"

	securejoin "github.com/cyphar/filepath-securejoin"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"kelp/internal/node/runtime/podinfo"
)

// What containerd writes into a spec's annotations.
const (
	sandboxID     = "io.kubernetes.cri.sandbox-id"
	podUID        = "io.kubernetes.cri.sandbox-uid"
	logDirectory  = "io.kubernetes.cri.sandbox-log-directory"
	containerName = "io.kubernetes.cri.container-name"
)

// shares are the folders that a sandbox mounts once, so that its containers share
// their locks, sockets and watches. Each has one of gVisor's mount hints. The
// first mount whose source is the hint's makes the file system, and every later
// one gets the same.
type shares struct {
	all []podinfo.Share
	// bundle is the sandbox's.
	bundle string
}

func readShares(s *specs.Spec, bundle string) (shares, error) {
	info, err := podinfo.Read(podinfo.Dir(s.Annotations[podUID]))
	return shares{info.Shares, filepath.Join(filepath.Dir(bundle), s.Annotations[sandboxID])}, err
}

// source is the source in share i's hint. It becomes a link to the volume.
func (sh shares) source(i int) string { return filepath.Join(sh.bundle, "shares", strconv.Itoa(i)) }

// heldMark is a file that exists once share i has been mounted.
func (sh shares) heldMark(i int) string { return sh.source(i) + ".held" }

// declare writes the hints into the sandbox's spec.
func (sh shares) declare(s *specs.Spec) error {
	hint := func(name, source, options string) {
		// gVisor shares a mount only if its hint has the type tmpfs, whatever the mount is.
		for field, value := range map[string]string{"type": "tmpfs", "share": "pod", "source": source, "options": options} {
			s.Annotations["dev.gvisor.spec.mount."+name+"."+field] = value
		}
	}
	for i, share := range sh.all {
		options := "rw"
		if share.Kind == podinfo.Claim {
			options += ",dcache=0" // Another pod may change a file that is not open.
		} else if share.Size > 0 {
			options += fmt.Sprint(",size=", share.Size)
		}
		hint(fmt.Sprint("share", i), sh.source(i), options)
	}
	for i, m := range s.Mounts {
		var fs unix.Statfs_t
		if m.Destination == "/dev/shm" && m.Type == "bind" && unix.Statfs(m.Source, &fs) == nil {
			hint("shm", m.Source, fmt.Sprint("rw,size=", fs.Blocks*uint64(fs.Bsize)))
			s.Mounts[i] = sharedMount(m, m.Source)
		}
	}
	// gVisor's shim replaces every hint's source with a volume's folder, unless it
	// finds no pod's UID in this name, which must have one or three parts for that.
	logs := filepath.Join(sh.bundle, "logs_"+s.Annotations[podUID])
	if err := os.Symlink(s.Annotations[logDirectory], logs); err != nil {
		return err
	}
	s.Annotations[logDirectory] = logs
	return os.Mkdir(filepath.Dir(sh.source(0)), 0o711)
}

// join makes a container's mounts the shared ones. It first starts a holder for
// those that no earlier container had.
func (sh shares) join(ctx context.Context, s *specs.Spec, id, bundle string, flags map[string]string) error {
	var fresh []int
	for at, m := range s.Mounts {
		i := sh.find(s.Annotations[containerName], m)
		if i < 0 {
			continue
		}
		if _, err := os.Stat(sh.heldMark(i)); err != nil && sh.all[i].Kind != podinfo.Memory && !slices.Contains(fresh, i) {
			_ = os.Remove(sh.source(i)) // An earlier try may have left it.
			if err := os.Symlink(m.Source, sh.source(i)); err != nil {
				return err
			}
			fresh = append(fresh, i)
		}
		// gVisor orders mounts by their length, and follows links only in those that it serves.
		root := filepath.Join(bundle, "rootfs")
		if resolved, err := securejoin.SecureJoin(root, m.Destination); err == nil {
			m.Destination = resolved[len(root):]
		}
		s.Mounts[at] = sharedMount(m, sh.source(i))
	}
	if len(fresh) == 0 {
		return nil
	}
	if err := sh.hold(ctx, s, id, fresh, flags); err != nil {
		return fmt.Errorf("mount the volumes that the pod's containers share: %w", err)
	}
	for _, i := range fresh {
		if err := os.WriteFile(sh.heldMark(i), nil, 0o600); err != nil {
			return err
		}
	}
	return nil
}

// find returns the share that a container's mount belongs to, or -1.
func (sh shares) find(container string, m specs.Mount) int {
	source, err := os.Stat(m.Source)
	if m.Type != "bind" || err != nil || !source.IsDir() {
		return -1
	}
	for i, share := range sh.all {
		// An ephemeral container is in no list.
		held, err := os.Stat(sh.source(i))
		if slices.Contains(share.Mounts, podinfo.Mount{Container: container, Path: path.Join("/", m.Destination)}) || (err == nil && os.SameFile(source, held)) {
			return i
		}
	}
	return -1
}

// sharedMount is m as a mount of the hint with that source.
func sharedMount(m specs.Mount, source string) specs.Mount {
	options := []string{"rw"}
	if slices.Contains(m.Options, "ro") || slices.Contains(m.Options, "rro") {
		options = []string{"ro"}
	}
	return specs.Mount{Destination: m.Destination, Type: "tmpfs", Source: source, Options: options}
}
