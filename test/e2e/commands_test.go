//go:build e2e

package e2e

import (
	"os"
	"strings"
	"testing"
)

func TestCommandsWithoutACluster(t *testing.T) {
	t.Parallel()
	s := newUser(t, newHost(t), "ann", ordinary)
	s.prints("kelp version", "v1.37.")
	s.prints("kelp version -o json | jq -r '.[]'", "v1.37.")
	help := s.run("kelp --help")
	for command := range strings.FieldsSeq("up down delete list status logs doctor kubectl kubeconfig shell image version completion") {
		if !strings.Contains(help, "  "+command+" ") {
			t.Errorf("the help lacks %s:\n%s", command, help)
		}
	}
	s.prints("set +u; source <(kelp completion bash); complete -p kelp", "kelp")
	s.equals("kelp list -o json | jq -c .", "[]")
	for _, command := range []string{"logs", "kubeconfig", "shell -- true", "image list", "kubectl get pods"} {
		if r := s.fails("kelp "+command, "kelp up"); r.code != 1 {
			t.Errorf("%v\nwant exit 1", r)
		}
	}
	for _, command := range []string{"sideways", "list -o pdf", "down extra", "image load"} {
		if r := s.try("kelp " + command); r.code != 2 || r.stderr == "" {
			t.Errorf("%v\nwant exit 2 and a message", r)
		}
	}
}

func TestCommandsOnARunningCluster(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.prints("kelp list", "kelp", "running")

	status := s.status()
	s.prints("kelp status | tr -s ' '", "State: running", status.APIServer)
	for name := range strings.FieldsSeq("keeper agent init containerd control-plane node") {
		c := s.component(name)
		if _, err := os.Stat(s.Host.ProcDir(c.PID)); err != nil || c.State != "running" || c.Restarts != 0 {
			t.Errorf("%+v (%v), want it running since the start", c, err)
		}
	}

	s.equals("kelp shell -- sh -c 'id -u; hostname'", "0\nkelp")
	s.equals(`echo "it's \$HOME" | kelp shell -- cat`, "it's $HOME")
	s.equals(`kelp shell -- echo '$(id); *'`, "$(id); *")
	if r := s.fails("kelp shell -- sh -c 'echo out; echo err >&2; exit 5'", "err"); r.code != 5 || r.stdout != "out\n" {
		t.Errorf("%v\nwant exit 5, and only out on standard output", r)
	}
	s.fails("kelp shell -- no-such-program", "no-such-program")
	s.useShell("kelp shell")

	// The kubelet logs every pod that it is given.
	follow := s.start("kelp logs node -f")
	follow.await("\n")
	s.run("kubectl run noticed --image registry.test/missing:1")
	follow.await(s.run("echo $NAMESPACE") + "/noticed")
	s.fails("kelp logs nonsense", "nonsense", "control-plane")

	// kelp kubectl is for its own cluster, whatever the kubeconfig says.
	s.equals("KUBECONFIG=/dev/null kelp kubectl get nodes -o name", "node/kelp")
	s.prints("kelp kubectl version --client", "v1.37.")
}

type diagnosis struct {
	OK     bool
	Checks []struct{ Name, Level, Detail, Remedy string }
}

func TestDoctor(t *testing.T) {
	t.Parallel()
	s := newUser(t, newHost(t), "ann", ordinary)
	var healthy diagnosis
	s.decode("kelp doctor -o json", &healthy)
	if !healthy.OK || len(healthy.Checks) == 0 {
		t.Errorf("on a good host: %+v", healthy)
	}
	s.awaitNoProcess()

	// The limit belongs to this user namespace, so the machine keeps its own.
	const forbidden = `unshare --user --map-current-user --keep-caps sh -ec '
		echo 0 >/proc/sys/user/max_user_namespaces
		exec setpriv --inh-caps -all --ambient-caps -all "$@"' sh `
	var sick diagnosis
	s.decode("! "+forbidden+"kelp doctor -o json", &sick)
	remedies := ""
	for _, c := range sick.Checks {
		if c.Level == "failed" {
			remedies += c.Remedy
		}
	}
	if sick.OK || !strings.Contains(remedies, "max_user_namespaces") {
		t.Errorf("with user namespaces switched off: %+v", sick)
	}
	s.fails(forbidden+"kelp up", "max_user_namespaces")
	s.awaitNoProcess()
}
