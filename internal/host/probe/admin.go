package probe

import (
	"errors"
	"fmt"
	"regexp"
	"strings"

	"kelp/internal/host/delegation"
)

// Request is one thing that only the host's admin can do.
type Request struct {
	Why string `json:"why"`
	// Required is set if no cluster runs without it.
	Required bool `json:"required"`
	// Commands are for root's shell.
	Commands string `json:"commands"`
}

var modprobe = regexp.MustCompile(`modprobe( -a)?( [a-z0-9_]+)+`)

// Requests is the list to send to the admin, what is required first.
func (c Capabilities) Requests() []Request {
	var required, optional []Request
	ask := func(level Level, why, commands string) {
		switch level {
		case Failed:
			required = append(required, Request{why, true, commands})
		case Warning:
			optional = append(optional, Request{why, false, commands})
		}
	}
	if c.RealRoot {
		return nil
	}
	switch s := c.NamespaceSwitch; s.Name {
	case "":
	case apparmorSwitch:
		ask(Failed, "let kelp use user namespaces",
			"cat >/etc/apparmor.d/kelp <<'EOF'\n"+c.Policy.apparmorProfile()+"EOF\napparmor_parser -r /etc/apparmor.d/kelp")
	default:
		ask(Failed, "let users create namespaces", setSysctl(s.Name, s.Wanted))
	}
	if load := modprobe.FindString(string(c.Inside.Network)); load != "" {
		ask(c.checkNetwork().Level, "load a kernel module for the cluster's network", load)
	}
	user := quote(c.User.String())
	limit := func(name string, value int) string {
		return fmt.Sprintf("echo %s - %s %d >>/etc/security/limits.d/kelp.conf", user, name, value)
	}
	ask(levelOf(c.Limits.OpenFiles, minOpenFiles, ampleOpenFiles), "allow more open files", limit("nofile", 65536))
	ask(levelOf(c.Limits.Processes, minProcesses, ampleProcesses), "allow more processes", limit("nproc", 16384))
	if !c.Limits.Inotify.OK() {
		ask(Failed, "allow more inotify instances", setSysctl("fs.inotify.max_user_instances", "1024"))
	}
	if !c.Limits.Keys.OK() {
		ask(Failed, "allow more keys", setSysctl("kernel.keys.maxkeys", "2000"))
	}
	switch {
	case c.User.UID == 0: // The IDs are those of the sandbox that kelp runs in.
	case c.User.Name == "" && !c.MapIDs.OK(): // No one command makes an account known.
	case !c.MapIDs.OK():
		ask(Warning, "let the user map their subordinate IDs", "apt-get install uidmap || dnf install shadow-utils")
	case c.IDs.Single():
		line, complete := c.grantLine(ampleIDs)
		command := "echo " + quote(line) + " | tee -a /etc/subuid /etc/subgid"
		if !complete {
			command = "# " + command
		}
		ask(Warning, "give containers and pods IDs of their own. The user can act as any of them, so make sure that nobody has one: "+c.Taken.caveat(), command)
	}
	if g := c.Cgroups; c.checkCgroups().Level != OK && (len(g.Controllers) > 0 || errors.Is(g.Failure, delegation.ErrNoControllers)) {
		const dir = "/etc/systemd/system/user@.service.d"
		ask(Warning, "let the kernel enforce pods' limits", "mkdir -p "+dir+"\n"+
			`printf '[Service]\nDelegate=cpu cpuset io memory pids\n' >`+dir+"/delegate.conf\nsystemctl daemon-reload")
	}
	return append(required, optional...)
}

func setSysctl(name, value string) string {
	return fmt.Sprintf("echo %s=%s >>/etc/sysctl.d/90-kelp.conf && sysctl -w %[1]s=%[2]s", name, value)
}

var plainWord = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._:@-]*$`)

// quote keeps a user's name a word to the shell, whatever is in it.
func quote(word string) string {
	if plainWord.MatchString(word) {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}
