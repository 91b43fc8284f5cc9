//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
)

// healthReport is what kelp status -o json says of a cluster's health.
type healthReport struct {
	State    string
	Healthy  bool
	Problems []string
}

// awaitHealthy waits until kelp status finds no problem.
func (s terminal) awaitHealthy() {
	s.t.Helper()
	s.eventually("kelp status -o json | jq -c '[.state, .healthy, .problems]'", `["running",true,[]]`)
}

// hasProblem checks that a script prints a healthReport with a problem that says each of want.
func (s terminal) hasProblem(script string, want ...string) (r healthReport) {
	s.t.Helper()
	s.decode(script, &r)
	if r.Healthy || !slices.ContainsFunc(r.Problems, func(p string) bool { return containsAll(p, want) }) {
		fatalf(s.t, "$ %s\n%+v\nwant a problem with %q", script, r, want)
	}
	return r
}

// suspend stops a component with SIGSTOP.
func (s terminal) suspend(name string) (resume func()) {
	s.t.Helper()
	pid := s.component(name).PID
	check(s.t, s.Host.Signal(pid, syscall.SIGSTOP))
	s.eventually(fmt.Sprintf("grep State: /proc/%d/status", pid), "stopped")
	return func() { check(s.t, s.Host.Signal(pid, syscall.SIGCONT)) }
}

func TestStatusNamesThePresentCause(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{flags: "--nodes 2", config: "kubelet: {config: {volumeStatsAggPeriod: 1s}}\n"})
	const status = "kelp status -o json"
	s.awaitHealthy()

	s.step("kubectl's own reports", func(s terminal) {
		s.equals("kubectl get cs --no-headers | awk '{print $1, $2}' | sort", "controller-manager Healthy\netcd-0 Healthy\nscheduler Healthy")
		s.equals("kubectl get cs scheduler -o jsonpath={.conditions[0].status}", "True")
		s.fails("kubectl get cs --as nobody", "Forbidden")
		s.equals("kubectl cluster-info | grep 'is running at'", "Kubernetes control plane is running at "+s.status().APIServer)
	})

	s.step("a claim is not given the disk's figures", func(s terminal) {
		s.apply("apiVersion: v1\nkind: PersistentVolumeClaim\nmetadata: {name: claim}\nspec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}")
		s.startPodSpec("keeps", `nodeSelector: {kubernetes.io/hostname: kelp}
automountServiceAccountToken: false
containers: [{name: c, image: registry.test/toolbox:1, volumeMounts: [{name: claim, mountPath: /a}, {name: scratch, mountPath: /b}]}]
volumes: [{name: claim, persistentVolumeClaim: {claimName: claim}}, {name: scratch, emptyDir: {}}]`)
		// All of a pod's volumes are measured in one pass.
		if got := s.eventually("kubectl get --raw /api/v1/nodes/kelp/proxy/stats/summary | jq -r '.pods[].volume[]?.name'", "scratch"); got != "scratch" {
			s.t.Errorf("these volumes have figures: %s", got)
		}
	})

	for _, name := range []string{"keeper", "agent", "mesh", "init", "containerd", "node", "control-plane"} {
		s.step("a suspended "+name, func(s terminal) {
			resume, silent := s.suspend(name), "the "+name+" process does not answer"
			if r := s.hasProblem(status, silent); r.State == "running" {
				s.t.Errorf("the state is %s", r.State)
			}
			if name == "keeper" || name == "containerd" {
				s.fails(upCommand, silent)
				s.hasProblem("kelp list -o json | jq '.[0]'", silent)
				s.prints("kelp status", "Problem:", silent)
				s.prints("kelp doctor", silent)
			}
			resume()
			s.awaitHealthy()
		})
	}

	s.step("a sick sibling", func(s terminal) {
		resume := s.with("KELP_CLUSTER=kelp-2").suspend("containerd")
		s.hasProblem(status, "node kelp-2", "containerd")
		s.hasProblem("kelp list -o json | jq '.[0]'", "node kelp-2", "containerd")
		resume()
		s.awaitHealthy()
	})

	s.step("a taint is a note for as long as it lasts", func(s terminal) {
		s.run("kubectl taint node kelp mine=yes:NoSchedule")
		s.prints("kelp status", "running", "the taint mine")
		s.run("kubectl taint node kelp mine-")
		if said := s.run("kelp status"); strings.Contains(said, "taint") {
			s.t.Error(said)
		}
	})

	s.step("a component that keeps ending", func(s terminal) {
		for restarts := 1; restarts <= 3; restarts++ {
			check(s.t, s.Host.Signal(s.component("agent").PID, syscall.SIGKILL))
			waitFor(s.t, func() error {
				if now := s.component("agent"); now.State != "running" || now.Restarts != restarts {
					return fmt.Errorf("not restarted: %+v", now)
				}
				return nil
			})
		}
		s.hasProblem(status, "the agent process keeps ending", "signal: killed")
	})

	s.run("kelp down")
	s.hasProblem(status, "stopped")
}

func TestUpFailsIfNoPodCouldRun(t *testing.T) {
	t.Parallel()
	s := newUser(t, newHost(t), "ann", ordinary)
	s.reportOnFailure()
	s.run("mkdir broken; cp /bin/false broken/crun")
	const up = " --config kelp.yaml"
	refuses := func(name, config string, want ...string) {
		s.step(name, func(s terminal) {
			clusterSpec{config: config}.configure(s)
			if r := s.fails("PATH=~/broken:$PATH "+upCommand+up, want...); strings.Contains(r.stderr, "timed out") {
				s.t.Errorf("%v\nwant it to fail without waiting", r)
			}
			s.awaitNoProcess()
		})
	}
	refuses("a runtime that starts nothing", "runtime: crun", "the runtime cannot start a pod", "crun")

	s.step("a start that is given up ends, whatever its processes do", func(s terminal) {
		clusterSpec{config: "kubelet: {config: {registerNode: false}}"}.configure(s)
		starting := s.start("exec " + upCommand + up)
		starting.await("Starting the node")
		for _, name := range []string{"init", "agent", "keeper"} {
			check(s.t, s.Host.Signal(s.component(name).PID, syscall.SIGSTOP))
		}
		check(s.t, starting.SignalGroup(syscall.SIGINT))
		if starting.wait() <= 0 || !strings.Contains(starting.output(), "while waiting for") {
			s.t.Errorf("want a failure that says what was awaited:\n%s", starting.output())
		}
		s.awaitNoProcess()
	})

	// A cluster that has been up has the objects that a new one would wait for.
	clusterSpec{}.up(s)
	s.run("kelp down")
	refuses("the scheduler lacks an API", "featureGates: {GenericWorkload: true}", "kube-scheduler", "podgroups", "could not find the requested resource", "runtime-config")
	refuses("a controller lacks an API", "apiServer: {flags: {runtime-config: batch/v1=false}}", "kube-controller-manager", "/apis/batch/v1/")
	refuses("kube-proxy is refused", "kubeProxy: {config: {clientConnection: {kubeconfig: /etc/kelp/scheduler.kubeconfig}}}", "kube-proxy", "forbidden")
	refuses("a disk too full", "kubelet: {config: {evictionHard: {nodefs.available: 1Pi}}}", "too full", "nodefs.available")
}
