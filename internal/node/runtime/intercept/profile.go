package intercept

import (
	"errors"
	"slices"

	specs "github.com/opencontainers/runtime-spec/specs-go"
)

// asking returns the pod's profile, which may be nil, changed to ask the
// listener at path about calls. What the profile forbids stays forbidden.
func asking(profile *specs.LinuxSeccomp, calls []Syscall, path string) (*specs.LinuxSeccomp, error) {
	profile = orUnconfined(profile)
	if profile.ListenerPath != "" {
		return nil, errors.New("kelp needs the container's one seccomp listener for itself, in single-ID mode and for direct sockets; remove listenerPath from the profile")
	}
	var asked []string
	var added []specs.LinuxSyscall
	add := func(name string, action specs.LinuxSeccompAction, conditions ...specs.LinuxSeccompArg) {
		added = append(added, specs.LinuxSyscall{Names: []string{name}, Action: action, Args: conditions})
	}
	for _, call := range calls {
		if !call.Always && !Allows(profile, call.Name) {
			continue
		} else if slices.Contains(asked, call.Name) {
			// Two features share it, so neither's conditions hold.
			added = slices.DeleteFunc(added, func(rule specs.LinuxSyscall) bool { return rule.Names[0] == call.Name })
			call.Only, call.Others = nil, nil
		}
		asked = append(asked, call.Name)
		if call.Only == nil {
			add(call.Name, specs.ActNotify)
		}
		for _, condition := range call.Only {
			add(call.Name, specs.ActNotify, condition)
		}
		for _, condition := range call.Others {
			add(call.Name, specs.ActAllow, condition)
		}
	}
	changed := replacing(profile, asked, added)
	changed.ListenerPath = path
	return changed, nil
}

// Ignore changes the profile in linux so that a call which it allows succeeds, and does nothing.
func Ignore(linux *specs.Linux, name string) {
	if Allows(linux.Seccomp, name) {
		rule := specs.LinuxSyscall{Names: []string{name}, Action: specs.ActErrno, ErrnoRet: new(uint(0))}
		linux.Seccomp = replacing(orUnconfined(linux.Seccomp), rule.Names, []specs.LinuxSyscall{rule})
	}
}

func orUnconfined(profile *specs.LinuxSeccomp) *specs.LinuxSeccomp {
	if profile == nil {
		return &specs.LinuxSeccomp{DefaultAction: specs.ActAllow, Architectures: architectures}
	}
	return profile
}

// replacing returns a copy of profile that has other rules for the named calls.
func replacing(profile *specs.LinuxSeccomp, names []string, rules []specs.LinuxSyscall) *specs.LinuxSeccomp {
	changed := *profile
	changed.Syscalls = nil
	for _, rule := range profile.Syscalls {
		rule.Names = slices.DeleteFunc(slices.Clone(rule.Names), func(name string) bool { return slices.Contains(names, name) })
		if len(rule.Names) > 0 {
			changed.Syscalls = append(changed.Syscalls, rule)
		}
	}
	changed.Syscalls = append(changed.Syscalls, rules...)
	return &changed
}

// Allows reports whether the profile lets a call pass with any arguments.
func Allows(profile *specs.LinuxSeccomp, name string) bool {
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
