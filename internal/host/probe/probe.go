// Package probe finds out what this machine lets the user do. Probe tries each
// thing once and yields a plain value; doctor, status and up all decide from
// that value, so they cannot disagree.
package probe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/user"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/plan"
	"kelp/internal/host/net/uplink"
	"kelp/internal/host/sandbox/userns"
	"kelp/internal/host/scratch"
)

// Capabilities is what the host offers.
type Capabilities struct {
	User User
	// RealRoot is set for the root of the host itself, not of a user namespace.
	RealRoot bool
	Kernel   string
	// IDs are the IDs that a namespace of this user can hold.
	IDs userns.IDs
	// StaysSingle is, for a cluster that was made with a single ID, the command
	// that deletes it. Probe leaves it to the caller.
	StaysSingle string
	// Taken are the IDs that a new grant must be clear of.
	Taken TakenIDs
	// MapIDs is the trial of the subordinate IDs that are granted, if any are.
	MapIDs Trial
	// Namespaces is the trial of user, mount, PID and network namespaces.
	// Without them, Inside was not tried.
	Namespaces Trial
	// NamespaceSwitch is the setting that forbids them, if one is found.
	NamespaceSwitch Switch
	// Folder is the state folder, and Writable the trial of making files there.
	Folder    string
	Writable  Trial
	FreeBytes uint64
	Inside    Inside
	Cgroups   Cgroups
	Allowance plan.Allowance
	Limits    Limits
	Sharing   plan.Kernel
	Policy    Policy
	// NetworkNotes say what the host's network settings cost.
	NetworkNotes []string
}

// Trial is the result of trying something: empty, or why it failed.
type Trial string

// OK reports whether the trial succeeded.
func (t Trial) OK() bool { return t == "" }

func trial(err error) Trial {
	if err == nil {
		return ""
	}
	return Trial(err.Error())
}

// Probe examines the host. Its trials use a folder below temp, which is on the
// file system of the state folder.
func Probe(ctx context.Context, temp string) (c Capabilities) {
	c = Capabilities{User: CurrentUser(ctx), RealRoot: IsRealRoot(), Folder: filepath.Dir(temp)}
	var name unix.Utsname
	if unix.Uname(&name) == nil {
		c.Kernel = unix.ByteSliceToString(name.Release[:])
	}
	c.IDs, c.NetworkNotes = grantedIDs(ctx, c.User), uplink.HostNotes()
	c.Limits, c.Policy = probeLimits(), probePolicy()
	c.Allowance, c.Sharing = allowance(), probeKernel(c.Limits.Processes)
	if !c.RealRoot {
		c.Cgroups = tryCgroups(ctx, c.User)
	}
	// Only now, since a cgroup cannot be divided while a getent runs in it.
	survey := startSurvey(ctx, c.User, c.IDs)
	defer func() { c.Taken = survey(time.Second) }()
	if c.RealRoot {
		return c
	}

	dir, remove, err := trialFolder(ctx, temp)
	if c.Writable = trial(err); err == nil {
		defer remove()
		var disk unix.Statfs_t
		if unix.Statfs(dir, &disk) == nil {
			c.FreeBytes = disk.Bavail * uint64(disk.Frsize)
		}
	}

	c.Inside, err = tryInside(c.IDs, dir)
	if errors.Is(err, userns.ErrHelper) {
		c.MapIDs, c.IDs = trial(err), c.IDs.Own()
		c.Inside, err = tryInside(c.IDs, dir)
	}
	c.Sharing.OwnPIDMax = c.Inside.OwnPIDMax
	if c.Namespaces = trial(err); err != nil || !c.Inside.Mounts.OK() {
		c.NamespaceSwitch = findSwitch()
	}
	return c
}

// trialFolder makes a folder in temp. If it cannot be removed, a later command does that.
func trialFolder(ctx context.Context, temp string) (dir string, remove func(), err error) {
	folder, err := scratch.Reserve(ctx, temp, "trial")
	if err != nil {
		return "", nil, err
	}
	remove = func() { _ = folder.Remove(os.RemoveAll) }
	if err := os.Mkdir(folder.Path, 0o700); err != nil {
		remove()
		return "", nil, err
	}
	return folder.Path, remove, nil
}

// IsRealRoot reports whether this process is the root of the host itself. Its
// ID may be anything in a user namespace, but /proc is always that root's.
func IsRealRoot() bool {
	var proc unix.Stat_t
	if unix.Stat("/proc", &proc) != nil {
		return os.Geteuid() == 0
	}
	// An owner who is not mapped shows as nobody.
	const nobody = 65534
	return proc.Uid == uint32(os.Geteuid()) && proc.Uid != nobody
}

// User is who runs kelp.
type User struct {
	UID, GID uint32
	// Name is empty for a user whom no database knows.
	Name string
}

// String is the user as /etc/subuid may name them.
func (u User) String() string { return cmp.Or(u.Name, fmt.Sprint(u.UID)) }

// CurrentUser looks up who runs kelp.
func CurrentUser(ctx context.Context) User {
	u := User{UID: uint32(os.Getuid()), GID: uint32(os.Getgid())}
	id := strconv.Itoa(os.Getuid())
	if entry, err := user.LookupUid(os.Getuid()); err == nil {
		u.Name = entry.Name
	} else if line, err := exec.CommandContext(ctx, "getent", "passwd", id).Output(); err == nil {
		// A static program cannot ask LDAP, but the host's own can.
		u.Name, _, _ = strings.Cut(string(line), ":")
	}
	return u
}
