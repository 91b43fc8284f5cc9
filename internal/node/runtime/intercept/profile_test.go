package intercept

import (
	"slices"
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// actions returns what each of the profile's matching rules does to a call with this first argument.
func actions(profile *specs.LinuxSeccomp, name string, arg uint64) (all []specs.LinuxSeccompAction) {
	fails := func(c specs.LinuxSeccompArg) bool {
		return !map[specs.LinuxSeccompOperator]bool{specs.OpEqualTo: arg == c.Value, specs.OpGreaterThan: arg > c.Value}[c.Op]
	}
	for _, rule := range profile.Syscalls {
		if slices.Contains(rule.Names, name) && !slices.ContainsFunc(rule.Args, fails) {
			all = append(all, rule.Action)
		}
	}
	return all
}

func TestProfileKeepsWhatItForbids(t *testing.T) {
	someArgs := []specs.LinuxSeccompArg{{Op: specs.OpEqualTo, Value: 5}}
	calls := []Syscall{{Name: "setuid"}, {Name: "setgid"}, {Name: "setreuid"}, {Name: "setns", Always: true}}
	for name, profile := range map[string]*specs.LinuxSeccomp{
		"allow list": {DefaultAction: specs.ActErrno, Syscalls: []specs.LinuxSyscall{
			{Names: []string{"read", "setgid"}, Action: specs.ActAllow},
			{Names: []string{"setreuid"}, Action: specs.ActAllow, Args: someArgs},
		}},
		"deny list": {DefaultAction: specs.ActLog, Syscalls: []specs.LinuxSyscall{
			{Names: []string{"setuid", "setns", "prctl"}, Action: specs.ActErrno},
			{Names: []string{"setreuid"}, Action: specs.ActKill, Args: someArgs},
		}},
	} {
		changed, err := asking(profile, calls, "/socket")
		if err != nil {
			t.Fatal(err)
		}
		for call, want := range map[string]bool{"setgid": true, "setns": true, "setuid": false, "setreuid": false, "read": false} {
			if slices.Contains(actions(changed, call, 5), specs.ActNotify) != want {
				t.Errorf("%s: the shim is asked about %s: %v", name, call, !want)
			}
		}
		if Allows(changed, "setuid") || !Allows(changed, "read") || Allows(profile, "setns") {
			t.Errorf("%s: the rules changed: %+v", name, changed)
		}
	}
	if _, err := asking(&specs.LinuxSeccomp{ListenerPath: "/agent"}, calls, "/socket"); err == nil {
		t.Error("a profile with a listener of its own was accepted")
	}
}

func TestEachCallMatchesOneRule(t *testing.T) {
	profile := &specs.LinuxSeccomp{DefaultAction: specs.ActErrno, Syscalls: []specs.LinuxSyscall{{Names: []string{"ptrace"}, Action: specs.ActAllow}}}
	alone, _ := asking(profile, []Syscall{attaching()}, "/socket")
	shared, _ := asking(profile, []Syscall{attaching(), {Name: "ptrace"}}, "/socket")
	for request, want := range map[uint64]specs.LinuxSeccompAction{
		unix.PTRACE_TRACEME: specs.ActNotify, unix.PTRACE_ATTACH: specs.ActNotify, unix.PTRACE_SEIZE: specs.ActNotify,
		unix.PTRACE_PEEKTEXT: specs.ActAllow, unix.PTRACE_SYSCALL: specs.ActAllow, unix.PTRACE_SETOPTIONS: specs.ActAllow,
		unix.PTRACE_SETREGSET: specs.ActAllow, unix.PTRACE_INTERRUPT: specs.ActAllow, unix.PTRACE_GET_SYSCALL_INFO: specs.ActAllow,
	} {
		if got := actions(alone, "ptrace", request); len(got) != 1 || got[0] != want {
			t.Errorf("request %#x: %v, want %s", request, got, want)
		}
		if got := actions(shared, "ptrace", request); len(got) != 1 || got[0] != specs.ActNotify {
			t.Errorf("request %#x, which another feature wants too: %v", request, got)
		}
	}
}
