//go:build e2e

package e2e

import (
	"errors"
	"slices"
	"strings"
	"syscall"
	"testing"

	"kelp/test/testhost"
)

func TestBadSettingsAreRefusedBeforeAnythingStarts(t *testing.T) {
	t.Parallel()
	s := newUser(t, newHost(t), "ann", ordinary)
	const header = "apiVersion: kelp/v1\n"
	for _, c := range []struct {
		name, config, flags string
		code                int
		want                []string
	}{
		{name: "unknown field", config: header + "network:\n  podCDIR: 10.1.0.0/16\n", want: []string{"bad.yaml:3", "podCDIR"}},
		{name: "wrong type", config: header + "apiServer: {port: high}\n", want: []string{"bad.yaml:2", "apiServer.port"}},
		{name: "not YAML", config: header + "mounts: [\n", want: []string{"bad.yaml", "YAML"}},
		{name: "other version", config: "apiVersion: kelp/v9\n", want: []string{"apiVersion", "kelp/v1"}},
		{name: "malformed range", config: header + "network: {podCIDR: 10.1.0.0/33}\n", want: []string{"network.podCIDR", "10.1.0.0/33"}},
		{
			name: "overlapping ranges", config: header + "network: {podCIDR: 10.1.0.0/16, serviceCIDR: 10.1.2.0/24}\n",
			want: []string{"network.serviceCIDR", "overlaps", "network.podCIDR"},
		},
		{name: "missing authority", config: header + "images: {registries: {a.test: {ca: absent.crt}}}\n", want: []string{"absent.crt"}},
		{name: "missing config", flags: "--config absent.yaml", want: []string{"absent.yaml"}},
		{name: "missing mount", flags: "--mount ~/absent", want: []string{"absent"}},
		{name: "mount over the node's own", flags: "--mount ~/bin:/proc", want: []string{"/proc"}},
		{name: "malformed mount", flags: "--mount a:b:c:d", code: 2, want: []string{"--mount"}},
		{name: "malformed address", flags: "--publish-address nowhere", code: 2, want: []string{"--publish-address", "nowhere"}},
		{name: "malformed timeout", flags: "--timeout soon", code: 2, want: []string{"--timeout", "soon"}},
		{name: "unknown flag", flags: "--colour", code: 2, want: []string{"--colour"}},
		{name: "name with a path", flags: "--name ../up", code: 2, want: []string{"../up", "name"}},
		{name: "name with capitals", flags: "--name My_Cluster", code: 2, want: []string{"My_Cluster", "name"}},
		{name: "long name", flags: "--name " + strings.Repeat("a", 300), code: 2, want: []string{"name"}},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := s.in(t)
			if c.config != "" {
				s.write("bad.yaml", c.config)
				c.flags = "--config bad.yaml"
			}
			r := s.fails("kelp up "+c.flags, c.want...)
			if c.code != 0 && r.code != c.code || r.stdout != "" {
				t.Errorf("%v\nwant exit %d and nothing on standard output", r, max(c.code, 1))
			}
			s.equals("kelp list -o json | jq -c .", "[]")
			s.awaitNoProcess()
		})
	}
}

// One user's first start goes wrong in every way, and then goes right.
func TestTroubledStart(t *testing.T) {
	t.Parallel()
	s := newUser(t, newHost(t), "ann", ordinary)
	s.reportOnFailure()
	const kubeconfig = "# Kept by hand.\napiVersion: v1\nkind: Config\ncontexts:\n- name: work\n  context: {cluster: work}\n"
	s.write(".kube/config", kubeconfig)
	untouched := func(s terminal) {
		s.t.Helper()
		s.awaitNoProcess()
		s.equals("cat .kube/config", strings.TrimSpace(kubeconfig))
	}

	s.step("taken port", func(s terminal) {
		l, err := s.Host.Listen("tcp", "127.0.0.1:16443")
		check(s.t, err)
		defer l.Close()
		// As a Windows editor saves it.
		s.write("port.yaml", "\ufeff# A fixed port.\r\napiVersion: kelp/v1\r\n\r\napiServer:\r\n  port: 16443\r\n")
		s.fails(upCommand+" --config port.yaml", "16443", "in use")
		untouched(s)
	})
	s.step("flag that upstream refuses", func(s terminal) {
		s.write("flag.yaml", "apiVersion: kelp/v1\napiServer: {flags: {no-such-flag: 'true'}}\n")
		s.fails(upCommand+" --config flag.yaml", "no-such-flag")
		untouched(s)
	})
	// However fast the machine, this start never ends.
	s.write("stuck.yaml", "apiVersion: kelp/v1\nkubelet: {config: {registerNode: false}}\n")
	s.step("timeout", func(s terminal) {
		s.fails("kelp up --config stuck.yaml --timeout 300ms", "300ms")
		untouched(s)
	})
	for _, moment := range []string{"internal-keeper", "control-plane"} {
		s.step("Ctrl-C once "+moment+" runs", func(s terminal) {
			up := s.start("exec " + upCommand + " --config stuck.yaml")
			waitFor(s.t, func() error {
				if s.count(moment) == 0 {
					return errors.New("it has not started:\n" + up.output())
				}
				return nil
			})
			check(s.t, up.SignalGroup(syscall.SIGINT))
			if up.wait() == 0 {
				s.t.Fatalf("up succeeded in spite of Ctrl-C:\n%s", up.output())
			}
			untouched(s)
		})
	}
	s.step("two at the same moment", func(s terminal) {
		first, second := s.start(upCommand+" --config port.yaml"), s.start(upCommand+" --config port.yaml")
		if first.wait() != 0 || second.wait() != 0 {
			s.t.Fatalf("want both to succeed, got\n%s\nand\n%s", first.output(), second.output())
		}
		if keepers, planes := s.count("internal-keeper"), s.count("control-plane"); keepers != 1 || planes != 1 {
			s.t.Errorf("%d keepers and %d control planes: %v", keepers, planes, s.processes())
		}
		if output := first.output() + second.output(); strings.ContainsAny(output, "\r\x1b") {
			s.t.Errorf("progress in a pipe has control characters: %q", output)
		}
		s.equals("kelp status -o json | jq -r .apiServer", "https://127.0.0.1:16443")
		s.equals("kubectl get nodes -o name", "node/kelp")
		s.equals("kubectl config get-contexts -o name", "kelp-kelp\nwork")
		s.prints("cat .kube/config", "# Kept by hand.")
	})
	s.step("the sandbox dies with its keeper", func(s terminal) {
		check(s.t, s.Host.Signal(s.component("keeper").PID, syscall.SIGKILL))
		s.awaitNoProcess()
	})
	s.step("in the foreground on a terminal, with a kubeconfig of its own", func(s terminal) {
		before := s.run("cat .kube/config")
		up, press := s.startOnTerminal("exec " + upCommand + " --foreground --kubeconfig own.yaml")
		up.await("is up in")
		s.prints("kubectl --kubeconfig own.yaml get nodes", " Ready")
		up.await("\x1b[")
		s.equals("stat -c %a own.yaml", "600")
		s.equals("cat .kube/config", before)
		press("\x03")
		if code := up.wait(); code != 0 {
			s.t.Errorf("exit %d after Ctrl-C:\n%s", code, up.output())
		}
		s.awaitNoProcess()
	})
}

// count is how many of the user's processes have this word as an argument.
func (s terminal) count(argument string) int {
	s.t.Helper()
	return len(slices.DeleteFunc(s.processes(), func(p testhost.Process) bool { return !slices.Contains(p.Args, argument) }))
}
