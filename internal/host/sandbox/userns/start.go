package userns

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"syscall"
)

const (
	self = "/proc/self/exe"
	// Entry is the first argument of a process that must call Enter.
	Entry = "internal-userns"
)

// Command returns the command that runs kelp with args, to pass to Start.
func Command(args ...string) *exec.Cmd {
	return &exec.Cmd{Path: self, Args: append([]string{"kelp"}, args...), SysProcAttr: &syscall.SysProcAttr{}}
}

// Start starts a Command as the root of a new user namespace.
func Start(cmd *exec.Cmd, ids IDs) error {
	cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
	// The root of a user namespace, as in a rootless container, needs no helper.
	if ids.Single() || os.Geteuid() == 0 {
		cmd.SysProcAttr.UidMappings = ids.UIDs.lines()
		cmd.SysProcAttr.GidMappings = ids.GIDs.lines()
		cmd.SysProcAttr.GidMappingsEnableSetgroups = !ids.Single()
		err := cmd.Start()
		if errors.Is(err, syscall.EPERM) && !ids.Single() {
			err = fmt.Errorf("%w: this takes the capabilities SETUID, SETGID and SETFCAP", ErrHelper)
		}
		return err
	}

	// Only the set-ID helpers may map subordinate IDs, and only of a process
	// that already runs. So the child waits in Enter until they are done.
	r, w, err := os.Pipe()
	if err != nil {
		return err
	}
	defer r.Close()
	defer w.Close()
	cmd.Args = slices.Insert(cmd.Args, 1, Entry, strconv.Itoa(3+len(cmd.ExtraFiles)))
	cmd.ExtraFiles = append(cmd.ExtraFiles, r)
	if err := cmd.Start(); err != nil {
		return err
	}
	if err = writeMap("newuidmap", cmd.Process.Pid, ids.UIDs); err == nil {
		err = writeMap("newgidmap", cmd.Process.Pid, ids.GIDs)
	}
	if err == nil {
		_, err = w.Write([]byte{1})
	}
	if err != nil {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	}
	return err
}

// ErrHelper marks a failure to map the subordinate IDs, where the own ID may do.
var ErrHelper = errors.New("cannot map subordinate IDs")

func writeMap(helper string, pid int, m Map) error {
	args := []string{strconv.Itoa(pid)}
	for _, line := range m.lines() {
		args = append(args, strconv.Itoa(line.ContainerID), strconv.Itoa(line.HostID), strconv.Itoa(line.Size))
	}
	out, err := exec.Command(helper, args...).CombinedOutput()
	switch {
	case err == nil:
		return nil
	case len(out) > 0:
		return fmt.Errorf("%w: %s", ErrHelper, bytes.TrimSpace(out))
	}
	return fmt.Errorf("%w: %w", ErrHelper, err)
}

// Enter is the child's half of Start, given the arguments after Entry. The
// process lost its capabilities when it was executed with no ID, so it waits
// for its IDs and executes itself again. Enter returns only on failure.
func Enter(args []string) error {
	if len(args) < 2 {
		return errors.New("missing arguments")
	}
	fd, err := strconv.Atoi(args[0])
	if err != nil {
		return err
	}
	pipe := os.NewFile(uintptr(fd), "mapped")
	if _, err := pipe.Read(make([]byte, 1)); err != nil {
		return fmt.Errorf("wait for the ID maps: %w", err)
	}
	pipe.Close()
	return syscall.Exec(self, append([]string{"kelp"}, args[1:]...), os.Environ())
}
