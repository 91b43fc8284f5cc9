package singleid

import (
	"errors"
	"fmt"
	"slices"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"kelp/internal/node/runtime/intercept"
	"kelp/internal/node/runtime/tracer"
)

var (
	// alwaysAsked are the calls that the shim sees in every container.
	alwaysAsked = append(intercept.Execs(), []intercept.Syscall{
		{Name: "setuid", Number: unix.SYS_SETUID}, {Name: "setgid", Number: unix.SYS_SETGID},
		{Name: "setreuid", Number: unix.SYS_SETREUID}, {Name: "setregid", Number: unix.SYS_SETREGID},
		{Name: "setresuid", Number: unix.SYS_SETRESUID}, {Name: "setresgid", Number: unix.SYS_SETRESGID},
		{Name: "setfsuid", Number: unix.SYS_SETFSUID}, {Name: "setfsgid", Number: unix.SYS_SETFSGID},
		{Name: "setgroups", Number: unix.SYS_SETGROUPS}, {Name: "getgroups", Number: unix.SYS_GETGROUPS},
		// A move needs setns, so the shim gives the profile's verdict on the others.
		{Name: "setns", Number: unix.SYS_SETNS, Always: true},
	}...)
	// askedOfRoot are those that the kernel gets right for a container that
	// starts as another user, and so in its final user namespace.
	askedOfRoot = []intercept.Syscall{
		{Name: "getuid", Number: unix.SYS_GETUID}, {Name: "getgid", Number: unix.SYS_GETGID},
		{Name: "geteuid", Number: unix.SYS_GETEUID}, {Name: "getegid", Number: unix.SYS_GETEGID},
		{Name: "getresuid", Number: unix.SYS_GETRESUID}, {Name: "getresgid", Number: unix.SYS_GETRESGID},
		{Name: "capset", Number: unix.SYS_CAPSET},
	}
	// moveNeeds are the calls that a process makes to be moved, besides setns.
	moveNeeds = []string{"execve", "close", "prctl", "capset"}
)

// asked returns the calls that a container's IDs depend on.
func asked(user specs.User, capabilities *specs.LinuxCapabilities) []intercept.Syscall {
	// Root can have other IDs than the kernel shows only in these cases.
	if user.UID == 0 && (user.GID != 0 || capabilities == nil ||
		slices.Contains(capabilities.Bounding, "CAP_SETUID") || slices.Contains(capabilities.Bounding, "CAP_SETGID")) {
		return slices.Concat(alwaysAsked, askedOfRoot)
	}
	return alwaysAsked
}

// checkMovable says what would keep a container's processes from being moved.
func checkMovable(profile *specs.LinuxSeccomp) error {
	for _, name := range moveNeeds {
		if !intercept.Allows(profile, name) {
			return fmt.Errorf("that needs the system call %s; allow it in the pod's seccomp profile", name)
		}
	}
	if !tracer.Allowed() {
		return errors.New("that needs ptrace, which kernel.yama.ptrace_scope=3 forbids; run the container as root, or ask the admin for subordinate IDs")
	}
	return nil
}
