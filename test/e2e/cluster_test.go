//go:build e2e

package e2e

import (
	"fmt"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"kelp/test/testhost"
)

// clusterSpec says how a user starts a cluster. Each has a host to itself.
type clusterSpec struct {
	user testhost.UserOptions
	// config is added to a config file that has apiVersion and images.
	config string
	// flags are more arguments of kelp up, as shell words.
	flags string
	// prepare, if set, runs before kelp up.
	prepare func(s terminal)
}

// stateDir is where kelp keeps a user's clusters, from their home.
const stateDir = ".local/share/kelp"

// ordinary is a user with the usual 65536 subordinate IDs.
var ordinary testhost.UserOptions

var upCommand = fmt.Sprintf("kelp up --timeout %v", patience)

// newCluster starts a cluster that only this test uses.
func newCluster(t *testing.T, spec clusterSpec) terminal {
	t.Helper()
	s := newUser(t, newHost(t), "ann", spec.user)
	s.reportOnFailure()
	spec.up(s)
	return s
}

func (spec clusterSpec) up(s terminal) {
	s.t.Helper()
	spec.configure(s)
	s.run(upCommand + " --config kelp.yaml " + spec.flags)
}

// configure writes kelp.yaml.
func (spec clusterSpec) configure(s terminal) {
	s.t.Helper()
	s.write("ca.crt", reg.CA)
	s.write("kelp.yaml", fmt.Sprintf(`apiVersion: kelp/v1
images:
  registries:
    %s: {ca: ca.crt}
    %s: {ca: ca.crt}
    %s: {plainHTTP: true}
%s`, reg.TLS, reg.Private, reg.Plain, spec.config))
	if spec.prepare != nil {
		spec.prepare(s)
	}
}

// A lazyCluster starts when a test first joins it, and runs until all end.
type lazyCluster struct {
	spec clusterSpec

	once  sync.Once
	owner *testhost.User
}

// shared is what most tests need. The node sees ~/share as /mnt/share, and
// ~/reference as /mnt/reference, read-only. Its owner is logged in to the
// private registry, but has not told kelp to use that.
var shared = &lazyCluster{spec: clusterSpec{
	flags: "--mount ~/share:/mnt/share --mount ~/reference:/mnt/reference:ro",
	prepare: func(s terminal) {
		s.run("mkdir share reference")
		s.dockerLogin()
	},
}}

// sharedCluster joins the shared cluster. The test must leave the node, and
// other tests' objects, alone.
func sharedCluster(t *testing.T) terminal {
	t.Helper()
	return shared.join(t)
}

var (
	namespaceCount atomic.Int32
	notInName      = regexp.MustCompile(`[^a-z0-9]+`)
)

// join returns a terminal whose kubectl and helm work in a new namespace,
// which is $NAMESPACE and is deleted after the test.
func (c *lazyCluster) join(t *testing.T) terminal {
	t.Helper()
	c.once.Do(func() {
		s := newUser(t, addHost(t), "ann", c.spec.user)
		defer func() {
			if c.owner == nil {
				s.report()
			}
		}()
		c.spec.up(s)
		c.owner = s.User
	})
	if c.owner == nil {
		t.Fatal("the cluster did not start; the first test that failed says why")
	}
	name := notInName.ReplaceAllString(strings.ToLower(strings.TrimPrefix(t.Name(), "Test")), "-")
	name = fmt.Sprintf("%.40s-%d", name, namespaceCount.Add(1))
	s := terminal{c.owner, t}.with("NAMESPACE="+name, "KUBECONFIG="+c.owner.Path(name+".kubeconfig"))
	t.Cleanup(func() { s.try("kubectl delete namespace $NAMESPACE --wait=false") })
	s.reportOnFailure()
	s.run(`install -m 600 ~/.kube/config "$KUBECONFIG"
		kubectl config set-context --current --namespace $NAMESPACE
		kubectl create namespace $NAMESPACE`)
	s.eventually("kubectl get serviceaccount default")
	return s
}

// apply creates or updates the objects of a manifest.
func (s terminal) apply(manifest string) {
	s.t.Helper()
	s.run(`kubectl apply -f - <<<"$1"`, manifest)
}

// await is kubectl wait, for arguments such as "--for=condition=Ready pod/web".
func (s terminal) await(args string) {
	s.t.Helper()
	s.run(fmt.Sprintf("kubectl wait --timeout %v %s", patience, args))
}

// awaitRollout waits until a workload such as deployment/web is up to date.
func (s terminal) awaitRollout(workload string) {
	s.t.Helper()
	s.run(fmt.Sprintf("kubectl rollout status --timeout %v %s", patience, workload))
}

// awaitEvent waits until the named object's events say each of want.
func (s terminal) awaitEvent(name string, want ...string) {
	s.t.Helper()
	s.eventually("kubectl get events -o custom-columns=:reason,:message --field-selector involvedObject.name="+name, want...)
}

// startPod runs an image's own command in a pod with the label run=NAME, and
// waits until it is ready.
func (s terminal) startPod(name, image string) {
	s.t.Helper()
	s.run(`kubectl run "$1" --image "$2"`, name, image)
	s.await("--for=condition=Ready pod/" + name)
}

// createPod creates a pod with the label run=NAME from the YAML of its spec.
func (s terminal) createPod(name, spec string) {
	s.t.Helper()
	s.apply(fmt.Sprintf("apiVersion: v1\nkind: Pod\nmetadata: {name: %s, labels: {run: %[1]s}}\nspec:\n  %s",
		name, strings.ReplaceAll(spec, "\n", "\n  ")))
}

// startPodSpec is createPod, and waits until the pod is ready.
func (s terminal) startPodSpec(name, spec string) {
	s.t.Helper()
	s.createPod(name, spec)
	s.await("--for=condition=Ready pod/" + name)
}

// clusterStatus is the output of kelp status -o json.
type clusterStatus struct {
	Name, State, APIServer string
	Components             []componentStatus
}

type componentStatus struct {
	Name, State   string
	PID, Restarts int
}

func (s terminal) status() (status clusterStatus) {
	s.t.Helper()
	s.decode("kelp status -o json", &status)
	return status
}

func (s terminal) component(name string) componentStatus {
	s.t.Helper()
	status := s.status()
	for _, c := range status.Components {
		if c.Name == name {
			return c
		}
	}
	s.t.Fatalf("kelp status has no %s: %+v", name, status)
	return componentStatus{}
}

// processes is the host's view of all that run under the user's IDs.
func (s terminal) processes() []testhost.Process {
	s.t.Helper()
	all, err := s.Processes()
	check(s.t, err)
	return all
}

// awaitNoProcess waits until nothing runs under the user's IDs.
func (s terminal) awaitNoProcess() {
	s.t.Helper()
	waitFor(s.t, func() error {
		if left := s.processes(); len(left) > 0 {
			return fmt.Errorf("processes are left: %v", left)
		}
		return nil
	})
}
