package delegation

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"kelp/internal/host/systemd"
	"kelp/internal/sys/cgroup"
)

// Source is where a subtree comes from.
type Source string

// The sources, in the order in which they are tried.
const (
	// Inherited is the cgroup that kelp was started in, and has to itself.
	Inherited Source = "inherited"
	// Scope is a transient scope of the user's systemd.
	Scope Source = "scope"
)

// Offer is what the host delegates. The zero value is nothing.
type Offer struct {
	Source      Source   `json:"source,omitempty"`
	Controllers []string `json:"controllers,omitempty"`
	// UnderSystemd is set if the subtree ends with the user's systemd.
	UnderSystemd bool `json:"underSystemd,omitempty"`
}

// The reasons for which a host offers nothing, beside systemd.ErrAbsent.
var (
	ErrVersion1      = errors.New("the host does not use cgroup v2")
	ErrConfined      = errors.New("kelp was started in a cgroup that it may neither divide nor leave")
	ErrNoControllers = errors.New("none of the controllers cpu, memory and pids is delegated to you")
)

// IdleEntry is the first argument of a process that must wait for the end of its input.
const IdleEntry = "internal-idle"

// Try finds a subtree, takes it as a cluster would, and gives it back. No child
// of this process may be running.
func Try(ctx context.Context) (Offer, error) {
	var st unix.Statfs_t
	if unix.Statfs(cgroup.Mount, &st) != nil || st.Type != unix.CGROUP2_SUPER_MAGIC {
		return Offer{}, ErrVersion1
	}
	own, err := cgroup.Of(os.Getpid())
	if err != nil {
		return Offer{}, err
	}
	switch {
	case own.Writable() && own.HoldsOnly(os.Getpid()) && delegated(ctx, own):
		return try(ctx, Inherited)
	case !mayLeave(own, os.Getuid()):
		return Offer{}, fmt.Errorf("%w (%s)", ErrConfined, own)
	}
	return try(ctx, Scope)
}

func try(ctx context.Context, source Source) (Offer, error) {
	idle := &exec.Cmd{Path: "/proc/self/exe", Args: []string{"kelp", IdleEntry}}
	input, err := idle.StdinPipe()
	if err == nil {
		err = idle.Start()
	}
	if err != nil {
		return Offer{}, err
	}
	defer func() { _ = idle.Wait() }()
	defer input.Close()
	tree, err := Take(ctx, source, "trial", idle.Process.Pid)
	if err != nil {
		return Offer{}, err
	}
	offer := Offer{Source: source, Controllers: tree.Node().Controllers(), UnderSystemd: UnderSystemd(cgroup.Dir(tree))}
	if err := tree.Release(); err != nil {
		return Offer{}, err
	}
	if !slices.ContainsFunc(offer.Controllers, func(c string) bool { return c == cgroup.CPU || c == cgroup.Memory || c == cgroup.PIDs }) {
		return Offer{}, ErrNoControllers
	}
	return offer, nil
}

// Unguarded reports whether a node with no subtree could change the cgroup that
// kelp was started in, which is then its root. The user's files there are the
// node's too, unless the host mounts cgroups with nsdelegate.
func Unguarded() bool {
	own, err := cgroup.Of(os.Getpid())
	if err != nil || unix.Access(string(own.Sub("cgroup.freeze")), unix.W_OK) != nil {
		return false
	}
	mounts, _ := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup2"))
	return len(mounts) > 0 && !slices.Contains(strings.Split(mounts[0].VFSOptions, ","), "nsdelegate")
}

// UnderSystemd reports whether the cgroup ends with the user's systemd.
func UnderSystemd(d cgroup.Dir) bool {
	return strings.Contains(string(d), fmt.Sprintf("/user@%d.service/", os.Getuid()))
}

// delegated reports whether a cgroup that the user can write to is left to
// them. They own all those of their systemd, which would undo kelp's changes to
// one that it has not delegated.
func delegated(ctx context.Context, d cgroup.Dir) bool {
	unit := filepath.Base(string(d))
	if kind := filepath.Ext(unit); !UnderSystemd(d) || (kind != ".service" && kind != ".scope") {
		return true
	}
	manager, err := systemd.Connect(ctx)
	if err != nil {
		return false
	}
	defer manager.Close()
	return manager.Delegates(ctx, unit)
}

// mayLeave reports whether a move from d to the user's systemd would shed no
// limit, and would not take the cluster out of a batch job or a system service.
func mayLeave(d cgroup.Dir, uid int) bool {
	slice := fmt.Sprintf("user-%d.slice", uid)
	if !strings.Contains(string(d), "/"+slice+"/") {
		return false
	}
	// The new scope will be below these too.
	shared := []string{slice, fmt.Sprintf("user@%d.service", uid), "app.slice"}
	for ; !slices.Contains(shared, filepath.Base(string(d))); d = d.Sub("..") {
		for _, file := range []string{"memory.max", "memory.high", "cpu.max", "cpuset.cpus"} {
			if limit := d.Words(file); len(limit) > 0 && limit[0] != "max" {
				return false
			}
		}
	}
	return true
}
