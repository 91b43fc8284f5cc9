package probe

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"kelp/internal/host/net/uplink"
	"kelp/internal/host/sandbox/userns"
	"kelp/internal/sys/lockfile"
	"kelp/internal/sys/mount"
	"kelp/internal/sys/wire"
)

// TrialEntry is the first argument of a process that must call RunTrials.
const TrialEntry = "internal-trials"

// Inside holds the trials that need namespaces.
type Inside struct {
	// Mounts is the trial of tmpfs, proc, sysfs and cgroup2, and of a hostname.
	Mounts  Trial
	Network Trial
	// NetworkFallback is set if Network failed but another driver can stand in.
	NetworkFallback bool
	// These are trials of the state folder's file system.
	Exec, Chown, Overlay Trial
	// Sockets is the trial of sockets, links, locks and shared mappings there.
	Sockets Trial
	// OwnPIDMax is set if a PID namespace has its own kernel.pid_max.
	OwnPIDMax bool
}

var insideFormat = wire.Format[Inside]{MaxBytes: 1 << 20}

func tryInside(ids userns.IDs, dir string) (Inside, error) {
	var inside Inside
	var stdout, stderr bytes.Buffer
	cmd := userns.Command(TrialEntry, dir)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	// In its own session it finishes, and cleans up, even after Ctrl-C.
	cmd.SysProcAttr.Setsid = true
	cmd.SysProcAttr.Cloneflags = unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS | unix.CLONE_NEWCGROUP
	if err := userns.Start(cmd, ids); err != nil {
		if start, ok := errors.AsType[*os.PathError](err); ok && !errors.Is(err, userns.ErrHelper) {
			err = start.Err
		}
		return inside, err
	}
	if err := cmd.Wait(); err != nil {
		return inside, fmt.Errorf("%w: %s", err, bytes.TrimSpace(stderr.Bytes()))
	}
	return insideFormat.Read(&stdout)
}

// RunTrials is the half of Probe in the new namespaces. It works in the empty
// folder dir, if there is one, and prints the results.
func RunTrials(ctx context.Context, dir string, out io.Writer) error {
	inside := Inside{OwnPIDMax: ownsPIDMax()}
	// This one mostly waits for the kernel, so the others run meanwhile.
	network := make(chan error, 1)
	go func() { network <- uplink.Probe(ctx) }()
	if dir != "" {
		if err := os.Chdir(dir); err != nil {
			return err
		}
		inside.Exec, inside.Chown, inside.Overlay = trial(tryExec()), trial(tryChown()), trial(tryOverlay())
		inside.Sockets = trial(trySpecialFiles())
		inside.Mounts = trial(tryMounts())
	}
	err := <-network
	inside.Network = trial(err)
	_, inside.NetworkFallback = errors.AsType[*uplink.FallbackError](err)
	return insideFormat.Write(out, inside)
}

func tryMounts() error {
	if err := mount.New("tmpfs", "root", 0, ""); err != nil {
		return err
	}
	defer func() { _ = unix.Unmount("root", unix.MNT_DETACH) }()
	return errors.Join(
		mount.Kernel("proc", "root/proc", "/proc"),
		mount.Kernel("sysfs", "root/sys", "/sys"),
		mount.New("cgroup2", "root/cgroup", unix.MS_RDONLY, ""),
		os.NewSyscallError("sethostname", unix.Sethostname([]byte("trial"))),
	)
}

// tryExec runs an empty program. The kernel finds it malformed only after it
// has found it allowed.
func tryExec() error {
	if err := errors.Join(os.WriteFile("program", nil, 0o700), os.Chmod("program", 0o700)); err != nil {
		return err
	}
	if err := unix.Exec("program", []string{"program"}, nil); !errors.Is(err, unix.ENOEXEC) {
		return fmt.Errorf("run a program: %w", err)
	}
	return nil
}

// trySpecialFiles does what the keeper, the kubelet and etcd do in the state
// folder, and what some network and FUSE file systems cannot.
func trySpecialFiles() error {
	socket, err := net.Listen("unix", "socket")
	if err != nil {
		return fmt.Errorf("make a socket: %w", err)
	}
	socket.Close()
	if err := os.Symlink("database", "link"); err != nil {
		return fmt.Errorf("make a symbolic link: %w", err)
	}
	lock, err := lockfile.Try("database", lockfile.Exclusive)
	if err != nil {
		return err
	}
	defer lock.Close()
	mapping, err := unix.Mmap(int(lock.Fd()), 0, 1, unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("map a file into memory: %w", err)
	}
	return unix.Munmap(mapping)
}

// tryChown gives a file to a subordinate ID.
func tryChown() error {
	const path = "owned"
	if err := os.WriteFile(path, nil, 0o600); err != nil {
		return err
	}
	defer func() { _ = os.Remove(path) }()
	if err := unix.Chown(path, 1, 1); err != nil {
		return fmt.Errorf("change a file's owner: %w", err)
	}
	var st unix.Stat_t
	if err := unix.Stat(path, &st); err != nil || st.Uid != 1 {
		return errors.New("a change of a file's owner does not last")
	}
	return nil
}

// tryOverlay does what a container does to its image: it replaces a folder.
func tryOverlay() error {
	for _, dir := range []string{"lower/folder/old", "upper", "work"} {
		if err := os.MkdirAll(dir, 0o700); err != nil {
			return err
		}
	}
	// The kernel leaves a folder in work that only this namespace can enter.
	defer func() { _ = os.RemoveAll("work") }()
	if err := mount.New("overlay", "merged", 0, "lowerdir=lower,upperdir=upper,workdir=work,userxattr"); err != nil {
		return err
	}
	defer func() { _ = unix.Unmount("merged", unix.MNT_DETACH) }()
	if err := errors.Join(os.RemoveAll("merged/folder"), os.Mkdir("merged/folder", 0o700)); err != nil {
		return err
	}
	if entries, err := os.ReadDir("merged/folder"); err != nil || len(entries) > 0 {
		return errors.New("a folder that was replaced in an overlay keeps its old content")
	}
	return nil
}
