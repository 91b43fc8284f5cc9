package singleid

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"
)

var (
	// alwaysAsked are the calls that the shim sees in every container.
	alwaysAsked = []string{
		"setuid", "setreuid", "setresuid", "setfsuid", "setgid", "setregid", "setresgid", "setfsgid",
		"setgroups", "getgroups", "execve", "execveat",
	}
	// askedOfRoot are those that the kernel gets right for a container that
	// starts as another user, and so in its final user namespace.
	askedOfRoot = []string{"getuid", "geteuid", "getresuid", "getgid", "getegid", "getresgid", "capset"}
	// moveNeeds are the calls that a process makes to be moved, besides setns.
	moveNeeds = []string{"execve", "close", "prctl", "capset"}
)

// intercepting returns the pod's profile, which may be nil, changed to ask the
// listener at path about IDs. What the profile forbids stays forbidden.
func intercepting(profile *specs.LinuxSeccomp, root bool, path string) (*specs.LinuxSeccomp, error) {
	if profile == nil {
		profile = &specs.LinuxSeccomp{DefaultAction: specs.ActAllow, Architectures: architectures}
	}
	if profile.ListenerPath != "" {
		return nil, errors.New("this node has a single ID, and needs the container's one seccomp listener for itself; remove listenerPath from the profile")
	}
	asked := slices.Clone(alwaysAsked)
	if root {
		asked = append(asked, askedOfRoot...)
	}
	asked = slices.DeleteFunc(asked, func(name string) bool { return !allows(profile, name) })
	// A move needs setns, so the shim gives the profile's verdict on the others.
	asked = append(asked, "setns")

	changed := *profile
	changed.ListenerPath, changed.Syscalls = path, nil
	for _, rule := range profile.Syscalls {
		rule.Names = slices.DeleteFunc(slices.Clone(rule.Names), func(name string) bool { return slices.Contains(asked, name) })
		if len(rule.Names) > 0 {
			changed.Syscalls = append(changed.Syscalls, rule)
		}
	}
	changed.Syscalls = append(changed.Syscalls, specs.LinuxSyscall{Names: asked, Action: specs.ActNotify})
	return &changed, nil
}

// allows reports whether the profile lets a call pass with any arguments.
func allows(profile *specs.LinuxSeccomp, name string) bool {
	if profile == nil {
		return true
	}
	passes := func(a specs.LinuxSeccompAction) bool { return a == specs.ActAllow || a == specs.ActLog }
	allowed := passes(profile.DefaultAction)
	for _, rule := range profile.Syscalls {
		switch {
		case !slices.Contains(rule.Names, name):
		case !passes(rule.Action):
			return false
		case len(rule.Args) == 0:
			allowed = true
		}
	}
	return allowed
}

// checkMovable says what would keep a container's processes from being moved.
func checkMovable(profile *specs.LinuxSeccomp) error {
	for _, name := range moveNeeds {
		if !allows(profile, name) {
			return fmt.Errorf("that needs the system call %s; allow it in the pod's seccomp profile", name)
		}
	}
	if scope, _ := os.ReadFile("/proc/sys/kernel/yama/ptrace_scope"); strings.TrimSpace(string(scope)) == "3" {
		return errors.New("that needs ptrace, which kernel.yama.ptrace_scope=3 forbids; run the container as root, or ask the admin for subordinate IDs")
	}
	return nil
}
