//go:build e2e

package chaos

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/clientcmd"

	"kelp/test/testhost"
)

// A user has a host to themselves, and at most one cluster.
type user struct {
	*testhost.User
	t *testing.T
	// api works in the default namespace, once up has run.
	api objects
}

type objects struct {
	nodes typedcorev1.NodeInterface
	pods  typedcorev1.PodInterface
	maps  typedcorev1.ConfigMapInterface
}

// settings spare the tests upstream's waits of five minutes: before a container
// that ends often is restarted, and before a node is trusted with its disk again.
const settings = `apiVersion: kelp/v1
images: {registries: {%s: {ca: ca.crt}}}
userNamespaces: {idsPerPod: 2048}
kubelet:
  config:
    crashLoopBackOff: {maxContainerRestartPeriod: 1s}
    evictionPressureTransitionPeriod: 5s
`

const (
	stateDir = "state"
	dataDir  = stateDir + "/clusters/kelp/nodes/kelp/data"
)

func newUser(t *testing.T, name string) *user {
	t.Helper()
	return newUserWith(t, name, testhost.UserOptions{})
}

func newUserWith(t *testing.T, name string, options testhost.UserOptions) *user {
	t.Helper()
	h, err := lan.AddHost(name)
	check(t, err)
	account, err := h.AddUser(name, options)
	check(t, err)
	account.Env = append(account.Env, "KELP_HOME="+account.Path(stateDir), "KELP_CLUSTER=kelp")
	u := &user{User: account, t: t}
	check(t, errors.Join(u.WriteFile("ca.crt", reg.CA, 0o644), u.WriteFile("kelp.yaml", fmt.Sprintf(settings, reg.TLS), 0o644)))
	t.Cleanup(func() {
		if t.Failed() && len(names(u.Path(dataDir))) > 0 {
			report, _ := u.try(`set +e; kelp status; ps axf -o pid,stat,args | cut -c -150
				kelp kubectl --request-timeout 20s get nodes,pods -o wide
				kelp kubectl --request-timeout 20s get events --sort-by .lastTimestamp | tail -n 15 | cut -c -500
				for log in keeper agent init containerd control-plane node; do echo "--- $log"; kelp logs $log --tail 12 | cut -c -500; done`)
			t.Logf("%s's cluster:\n%s", name, report)
		}
		check(t, errors.Join(h.Close(), os.RemoveAll(h.Root().Home)))
	})
	return u
}

// try runs a script, and returns all that it printed.
func (u *user) try(script string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), *patience)
	defer cancel()
	out, err := u.Command(ctx, "bash", append([]string{"-eo", "pipefail", "-c", script, "bash"}, args...)...).CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%s$ %s\n%s%w", u.Name, script, out, err)
	}
	return strings.TrimSpace(string(out)), err
}

func (u *user) run(script string, args ...string) string {
	u.t.Helper()
	out, err := u.try(script, args...)
	check(u.t, err)
	return out
}

const upCommand = "kelp up --timeout 0"

// create starts the user's cluster for the first time.
func (u *user) create(flags string) {
	u.t.Helper()
	u.run(upCommand + " --config kelp.yaml " + flags)
	u.connect()
}

// connect makes a client from the user's own kubeconfig.
func (u *user) connect() {
	u.t.Helper()
	config, err := clientcmd.BuildConfigFromFlags("", u.Path(".kube/config"))
	check(u.t, err)
	config.Dial, config.QPS, config.Timeout = u.Dial, -1, 30*time.Second
	client, err := kubernetes.NewForConfig(config)
	check(u.t, err)
	core := client.CoreV1()
	u.api = objects{core.Nodes(), core.Pods(metav1.NamespaceDefault), core.ConfigMaps(metav1.NamespaceDefault)}
}

// status is the output of kelp status.
type status struct {
	State          string
	Notes          []string
	Healthy        bool
	Problems       []string
	SubordinateIDs int
	IDBlocks       *struct{ Used int }
	Components     []struct {
		Name string
		PID  int
	}
}

func (u *user) status() (s status) {
	u.t.Helper()
	check(u.t, json.Unmarshal([]byte(u.run("kelp status -o json 2>/dev/null")), &s))
	return s
}

func (u *user) processes() []testhost.Process {
	u.t.Helper()
	all, err := u.Processes()
	check(u.t, err)
	return all
}

func (u *user) kill(p testhost.Process) {
	u.t.Helper()
	if err := u.Host.Signal(p.PID, syscall.SIGKILL); !errors.Is(err, os.ErrProcessDone) {
		check(u.t, err)
	}
}

// killAll kills until nothing of the user's runs.
func (u *user) killAll() {
	u.t.Helper()
	await(u.t, "all processes to die", func() error {
		left := u.processes()
		for _, p := range left {
			u.kill(p)
		}
		return none("processes", left)
	})
}

func none[T any](what string, left []T) error {
	if len(left) > 0 {
		return fmt.Errorf("%s are left: %v", what, left)
	}
	return nil
}
