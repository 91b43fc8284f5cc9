package probe

import (
	"fmt"
	"os"
	"slices"
	"strings"
)

// Policy is what the host's admin has set that bears on a cluster.
type Policy struct {
	SELinuxEnforcing bool
	Swap             bool
	// Program is the path of the kelp file, for an AppArmor profile.
	Program string
}

func probePolicy() Policy {
	enforce, _ := os.ReadFile("/sys/fs/selinux/enforce")
	swaps, _ := os.ReadFile("/proc/swaps")
	program, _ := os.Executable()
	return Policy{SELinuxEnforcing: string(enforce) == "1", Swap: swapsToDisk(string(swaps)), Program: program}
}

// swapsToDisk reads /proc/swaps, whose first line is a heading.
func swapsToDisk(table string) bool {
	_, areas, _ := strings.Cut(table, "\n")
	for area := range strings.Lines(areas) {
		if !strings.HasPrefix(area, "/dev/zram") {
			return true
		}
	}
	return false
}

func (p Policy) checks() []Check {
	var checks []Check
	if p.SELinuxEnforcing {
		checks = append(checks, Check{"SELinux", Warning,
			"SELinux is enforcing, but the node and all its pods run in your own context: seLinuxOptions are accepted and have no effect", ""})
	}
	if p.Swap {
		checks = append(checks, Check{"swap", Warning, "swap is on, so pods' memory and their Secrets may be written to it", ""})
	}
	return checks
}

// Switch is a sysctl, and the value that kelp needs.
type Switch struct{ Name, Wanted string }

// apparmorSwitch is Ubuntu's, from 24.04: a program with no profile gets a user
// namespace, but no capabilities in it.
const apparmorSwitch = "kernel.apparmor_restrict_unprivileged_userns"

// findSwitch looks for the setting that forbids namespaces.
func findSwitch() Switch {
	for _, s := range []struct{ name, off, wanted string }{
		{"user.max_user_namespaces", "0", "15000"},
		{"user.max_net_namespaces", "0", "15000"},
		{"user.max_mnt_namespaces", "0", "15000"},
		{"user.max_pid_namespaces", "0", "15000"},
		{"user.max_ipc_namespaces", "0", "15000"},
		{"user.max_uts_namespaces", "0", "15000"},
		{"user.max_cgroup_namespaces", "0", "15000"},
		{"kernel.unprivileged_userns_clone", "0", "1"},
		{apparmorSwitch, "1", "0"},
	} {
		value, err := os.ReadFile("/proc/sys/" + strings.ReplaceAll(s.name, ".", "/"))
		if err == nil && strings.TrimSpace(string(value)) == s.off {
			return Switch{s.name, s.wanted}
		}
	}
	return Switch{}
}

func (c Capabilities) switchRemedy(otherwise string) string {
	switch s := c.NamespaceSwitch; s.Name {
	case "":
		return otherwise
	case apparmorSwitch:
		return "AppArmor restricts user namespaces here; ask the admin to install the profile that kelp doctor prints"
	default:
		return fmt.Sprintf("ask the admin for: sysctl -w %s=%s", s.Name, s.Wanted)
	}
}

// literalPath writes a path so that AppArmor takes none of it for a pattern or a variable.
func literalPath(path string) string {
	var out strings.Builder
	for _, b := range []byte(path) {
		switch {
		case strings.IndexByte(`*?[]{}^,\"`, b) >= 0:
			out.WriteString(`\` + string(b))
		case b < ' ' || b > '~':
			fmt.Fprintf(&out, `\%03o`, b)
		default:
			out.WriteByte(b)
		}
	}
	return out.String()
}

// apparmorProfile allows kelp by the path of its file, which an upgrade keeps.
// The programs that it unpacks inherit the profile.
func (p Policy) apparmorProfile() string {
	paths := []string{"usr/bin/kelp", "usr/local/bin/kelp"}
	if own := literalPath(strings.TrimPrefix(p.Program, "/")); own != "" && !slices.Contains(paths, own) {
		paths = append(paths, own)
	}
	return fmt.Sprintf(`abi <abi/4.0>,
include <tunables/global>
profile kelp "/{%s}" flags=(unconfined) {
  userns,
}
`, strings.Join(paths, ","))
}
