//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"kelp/test/images"
	"kelp/test/testhost"
)

// admin is a terminal of the host's root.
func admin(s terminal) terminal { return terminal{s.Host.Root(), s.t} }

// fetchToolbox gives the user the toolbox image as ~/toolbox.tar.
func (s terminal) fetchToolbox() {
	s.t.Helper()
	archive, err := images.Toolbox.Archive(s.t.Context(), images.DockerArchive, "localhost/toolbox:1")
	check(s.t, err)
	check(s.t, s.CopyFile(archive, "toolbox.tar"))
}

// servesAPod loads ~/toolbox.tar with the given kelp command, serves a page from
// it, and fetches that by Service name.
func (s terminal) servesAPod(kelp string) {
	s.t.Helper()
	s.run(fmt.Sprintf(`%[1]s image load - <toolbox.tar
		%[1]s kubectl run web --image localhost/toolbox:1 --port 80 --expose -- sh -c 'mkdir /www; echo hello >/www/index.html; httpd -h /www; trap exit TERM; sleep 86400 & wait'
		%[1]s kubectl wait --timeout %[2]v --for=condition=Ready pod/web`, kelp, patience))
	s.eventually(kelp+" kubectl exec web -- timeout 5 wget -qO- http://web", "hello")
}

// One host has all the oddities that kelp should take in its stride.
func TestAnOddHost(t *testing.T) {
	t.Parallel()
	home := "my home/" + strings.Repeat("very-deep/", 15) + "ann"
	s := newUser(t, newHost(t), "ann", testhost.UserOptions{Home: home}).
		with("HTTP_PROXY=http://192.0.2.254:3128", "HTTPS_PROXY=http://192.0.2.254:3128", "XDG_RUNTIME_DIR=")
	s.reportOnFailure()
	s.fetchToolbox()
	// By number, in two ranges, and out of order.
	grant := fmt.Sprintf("%[1]d:%[2]d:35536\n%[1]d:%[3]d:30000\n", s.UID, s.FirstSubID+30000, s.FirstSubID)
	admin(s).run(`printf %s "$1" | tee /etc/subuid >/etc/subgid
		printf My_Laptop >/proc/sys/kernel/hostname
		ip route del default; ip -6 route del default
		rm /etc/resolv.conf`, grant)

	s.run("mkdir 'my data'; echo mine >'my data/file'; umask 077; ulimit -n 2048 -u 1024; " + upCommand + " --mount 'my data:/mnt/my data'")
	s.servesAPod("kelp")
	s.equals("kelp shell -- cat '/mnt/my data/file'", "mine")
	s.prints("kelp status", "65536 subordinate", "2048 open files", "only 1024 processes")
	s.startPodSpec("high", `securityContext: {runAsUser: 65000}
containers: [{name: c, image: "localhost/toolbox:1"}]`)
	s.prints("kubectl exec high -- sh -c 'id -u; cat /var/run/secrets/kubernetes.io/serviceaccount/namespace'", "65000", "default")

	s.step("a host that shares the home", func(s terminal) {
		u, err := newHost(s.t).Admit(s.User)
		check(s.t, err)
		other := terminal{u, s.t}
		// Test hosts share a kernel. On another machine, the socket leads nowhere.
		// The keeper is held still, since it would make the socket again.
		const socket = nodeDir + "/control.sock"
		keeper := s.component("keeper").PID
		check(s.t, s.Host.Signal(keeper, syscall.SIGSTOP))
		s.run("mv " + socket + " aside")
		other.prints("kelp status", "running on the host My_Laptop")
		for _, command := range []string{"up", "down", "delete --yes"} {
			other.fails("kelp "+command, "running on the host My_Laptop")
		}
		s.run("mv aside " + socket)
		check(s.t, s.Host.Signal(keeper, syscall.SIGCONT))
		s.run("kelp down")
		other.run(upCommand)
		other.eventually("kubectl exec web -- timeout 5 wget -qO- http://web", "hello")
		other.run("kelp delete --yes")
	})
	s.awaitNoProcess()
}

// mountWithFUSE shows a folder of the home at a new path. Like NFS, the mount
// refuses to give a user's files away, and its server checks their modes itself.
func (s terminal) mountWithFUSE(folder, at string) {
	s.t.Helper()
	s.run(`mkdir "$1"`, at)
	admin(s).run(`mkdir /run/dev; mount -t tmpfs dev /run/dev; mknod -m 666 /run/dev/fuse c 10 229
		mount --bind /run/dev/fuse /dev/fuse
		echo user_allow_other >/etc/fuse.conf`)
	s.run(`bindfs --chown-deny --chgrp-deny --xattr-none "$1" "$2" </dev/null >/dev/null 2>&1`, s.Path(folder), at)
}

func TestAHomeOnFUSE(t *testing.T) {
	t.Parallel()
	s := newUser(t, newHost(t), "ann", testhost.UserOptions{}).with("KELP_HOME=/tmp/net/kelp")
	s.reportOnFailure()
	s.fetchToolbox()
	s.run("mkdir export")
	s.mountWithFUSE("export", "/tmp/net")
	s.prints(upCommand+" 2>&1", "copies its whole image", "KELP_HOME")
	s.servesAPod("kelp")
	if said := s.runsOddImage(); !strings.Contains(said, "open to their owner") {
		t.Errorf("the load does not say that it has changed modes:\n%s", said)
	}
	s.fails("mkdir app; echo FROM scratch >app/Dockerfile; kelp build app", "cannot store those", "KELP_HOME")
	s.run("kelp delete --yes")
	s.equals("ls -A export/kelp/clusters export/kelp/tmp | grep -v : | xargs", "")
}

// Each of these is refused before anything starts, by up and doctor alike.
func TestHostsThatAreRefused(t *testing.T) {
	t.Parallel()
	s := newUser(t, newHost(t), "ann", testhost.UserOptions{})
	admin(s).run(`mkdir /run/noexec /run/full
		mount -t tmpfs -o noexec,mode=777 noexec /run/noexec
		mount -t tmpfs -o size=8m,mode=777 full /run/full`)
	// These limits are per user namespace, so the machine's own stay as they are.
	limit := func(name, value string) string {
		return fmt.Sprintf(`unshare --map-auto --map-root-user sh -c 'echo %s >/proc/sys/user/%s; exec "$@"' -`, value, name)
	}
	for name, c := range map[string]struct{ prefix, cause, remedy, request string }{
		"noexec":             {"KELP_HOME=/run/noexec/kelp", "noexec", "KELP_HOME", ""},
		"a full disk":        {"KELP_HOME=/run/full/kelp", "MiB free", "free some space", ""},
		"few open files":     {"prlimit --nofile=512", "only 512 files", "nofile", "echo ann - nofile 65536"},
		"few processes":      {"prlimit --nproc=200", "only 200 processes", "ulimit -u", "echo ann - nproc"},
		"few inotify":        {limit("max_inotify_instances", "5"), "5 inotify instances are free", "max_user_instances", "fs.inotify.max_user_instances=1024"},
		"no user namespaces": {limit("max_user_namespaces", "0"), "cannot create user", "user.max_user_namespaces", "sysctl -w user.max_user_namespaces=15000"},
		"no net namespaces":  {limit("max_net_namespaces", "0"), "cannot create user", "user.max_net_namespaces", "sysctl -w user.max_net_namespaces=15000"},
		"a masked /proc": {`unshare --map-auto --map-root-user --mount sh -c 'mount --bind /dev/null /proc/version; exec "$@"' -`,
			"cannot build the node's root", "unmask=ALL", ""},
	} {
		t.Run(name, func(t *testing.T) {
			s := s.in(t)
			s.fails(c.prefix+" kelp up", c.cause, c.remedy)
			if r := s.fails(c.prefix + " kelp doctor"); !containsAll(r.stdout, []string{c.cause, c.remedy, c.request}) {
				t.Errorf("%v\nwant %q", r, c)
			}
			s.equals(c.prefix+" kelp list -o json", "[]")
			s.awaitNoProcess()
		})
	}
}

// newuidmap serves only a user whom the host can name.
func TestAUserWhoIsNotInPasswd(t *testing.T) {
	t.Parallel()
	s := newUser(t, newHost(t), "ann", testhost.UserOptions{})
	s.reportOnFailure()
	s.fetchToolbox()
	admin(s).run(`sed -i /^ann:/d /etc/passwd; sed -i "s/^ann:/$1:/" /etc/subuid /etc/subgid`, fmt.Sprint(s.UID))
	s.prints("kelp doctor", fmt.Sprintf("%d (UID %[1]d)", s.UID), "cannot map subordinate IDs", "getent passwd")
	s.run(upCommand)
	s.servesAPod("kelp")
}
