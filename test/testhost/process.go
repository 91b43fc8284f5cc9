package testhost

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// Process is a live process as the host's administrator sees it, whatever
// namespaces it is in.
type Process struct {
	// PID and Parent are numbered as on the host, not as on the machine.
	PID, Parent int
	// UIDs are the real, effective, saved and file system IDs.
	UIDs [4]uint32
	Args []string
	// UIDMap is that of the process's user namespace, in the host's IDs.
	UIDMap []IDRange
}

// IDRange is one line of an ID map.
type IDRange struct{ Inside, Outside, Count uint32 }

func (p Process) String() string {
	return fmt.Sprintf("pid %d uid %d %s", p.PID, p.UIDs[0], strings.Join(p.Args, " "))
}

// ProcDir is where the machine finds the host's /proc/PID.
func (h *Host) ProcDir(pid int) string { return fmt.Sprintf("%s/%d", h.proc(), pid) }

func (h *Host) proc() string { return fmt.Sprintf("/proc/%d/root/proc", h.init.pid) }

// Processes lists the host's processes, but for its PID 1 and those that have exited.
func (h *Host) Processes() ([]Process, error) {
	entries, err := os.ReadDir(h.proc())
	if err != nil {
		return nil, err
	}
	var all []Process
	for _, e := range entries {
		pid, err := strconv.Atoi(e.Name())
		if err != nil || pid == 1 {
			continue
		}
		switch p, err := h.process(pid); {
		case err == nil:
			all = append(all, p)
		case !errors.Is(err, os.ErrNotExist) && !errors.Is(err, syscall.ESRCH) && !errors.Is(err, syscall.EINVAL):
			return nil, err
		}
	}
	return all, nil
}

// Processes lists those that run under the user's own or subordinate IDs.
func (u *User) Processes() ([]Process, error) {
	all, err := u.Host.Processes()
	return slices.DeleteFunc(all, func(p Process) bool { return !u.Owns(p.UIDs[0]) }), err
}

func (h *Host) process(pid int) (Process, error) {
	p := Process{PID: pid}
	files := map[string]string{}
	for _, name := range []string{"cmdline", "uid_map", "status"} {
		data, err := os.ReadFile(h.ProcDir(pid) + "/" + name)
		if err != nil {
			return p, err
		}
		files[name] = string(data)
	}
	p.Args = strings.Split(strings.TrimSuffix(files["cmdline"], "\x00"), "\x00")
	var errs []error
	scan := func(s string, into ...any) {
		_, err := fmt.Sscan(s, into...)
		errs = append(errs, err)
	}
	for line := range strings.Lines(files["status"]) {
		switch key, value, _ := strings.Cut(line, ":\t"); key {
		case "FDSize":
			// A process lets go of its files, and so of its locks, before it is a zombie.
			if value == "0\n" {
				return p, syscall.ESRCH
			}
		case "PPid":
			scan(value, &p.Parent)
		case "Uid":
			scan(value, &p.UIDs[0], &p.UIDs[1], &p.UIDs[2], &p.UIDs[3])
		}
	}
	for line := range strings.Lines(files["uid_map"]) {
		var r IDRange
		scan(line, &r.Inside, &r.Outside, &r.Count)
		p.UIDMap = append(p.UIDMap, r)
	}
	return p, errors.Join(errs...)
}

// Signal signals a process by its PID on the host. It cannot reach any other
// process of the machine. A process that is gone gives os.ErrProcessDone.
func (h *Host) Signal(pid int, sig syscall.Signal) error {
	dir, err := os.Open(h.ProcDir(pid))
	if err == nil {
		defer dir.Close()
		err = unix.PidfdSendSignal(int(dir.Fd()), sig, nil, 0)
	}
	if errors.Is(err, os.ErrNotExist) || errors.Is(err, syscall.ESRCH) {
		return os.ErrProcessDone
	}
	return err
}
