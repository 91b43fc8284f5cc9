//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"syscall"
	"testing"

	"kelp/test/testhost"
)

// withArgument returns the user's processes whose last argument is arg.
func (s terminal) withArgument(arg string) []testhost.Process {
	return slices.DeleteFunc(s.processes(), func(p testhost.Process) bool { return len(p.Args) == 0 || p.Args[len(p.Args)-1] != arg })
}

func (s terminal) awaitWithArgument(arg string, count int) {
	s.t.Helper()
	waitFor(s.t, func() error {
		if found := s.withArgument(arg); len(found) != count {
			return fmt.Errorf("want %d processes with %s, found %v", count, arg, found)
		}
		return nil
	})
}

func TestNoProcessOutlivesItsContainer(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	pod := func(sharing, mark string) string {
		return sharing + `: true
restartPolicy: Never
containers:
- {name: ends, image: registry.test/toolbox:1, command: [sh, -c, "(setsid sleep ` + mark + ` &); until [ -e /stop ]; do sleep 0.1; done"]}
- {name: stays, image: registry.test/toolbox:1}`
	}
	for sharing, mark := range map[string]string{"shareProcessNamespace": "86401", "hostPID": "86402"} {
		name := strings.ToLower(sharing)
		s.startPodSpec(name, pod(sharing, mark))
		s.run(`kubectl exec $1 -c ends -- sh -c "setsid sleep $2 </dev/null >/dev/null 2>&1 &"`, name, mark)
		s.awaitWithArgument(mark, 2)
		s.try("kubectl exec $1 -c ends -- touch /stop", name) // The exec may end with its container.
		s.awaitWithArgument(mark, 0)
		s.run("kubectl exec $1 -c stays -- true", name)
	}

	s.startPodSpec("shimless", pod("hostPID", "86403"))
	s.awaitWithArgument("86403", 1)
	check(t, s.Host.Signal(s.withArgument("86403")[0].Parent, syscall.SIGKILL))
	s.awaitWithArgument("86403", 0)
}

func TestContainersHaveTheirOwnFigures(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	// The busy one spends 2 s of CPU time in a child that then ends, and holds 64 MiB.
	s.startPodSpec("measured", `shareProcessNamespace: true
terminationGracePeriodSeconds: 1
containers:
- name: busy
  image: registry.test/toolbox:1
  command: [sh, -c, "sh -c 'ulimit -t 2; while :; do :; done'; dd if=/dev/zero bs=64M count=1 | sleep 86400"]
- {name: idle, image: registry.test/toolbox:1}`)
	type container struct {
		Name   string
		CPU    struct{ UsageCoreNanoSeconds float64 }
		Memory struct{ WorkingSetBytes float64 }
	}
	waitFor(t, func() error {
		var summary struct {
			Pods []struct {
				PodRef     struct{ Name string }
				Containers []container
			}
		}
		r := s.try("kubectl get --raw /api/v1/nodes/kelp/proxy/stats/summary")
		if err := json.Unmarshal([]byte(r.stdout), &summary); err != nil {
			return fmt.Errorf("%v\n%w", r, err)
		}
		found := map[string]container{}
		for _, pod := range summary.Pods {
			for _, c := range pod.Containers {
				found[pod.PodRef.Name+"/"+c.Name] = c
			}
		}
		within := func(name string, seconds, mebibytes [2]float64) bool {
			cpu, memory := found[name].CPU.UsageCoreNanoSeconds/1e9, found[name].Memory.WorkingSetBytes/(1<<20)
			return cpu >= seconds[0] && cpu <= seconds[1] && memory > mebibytes[0] && memory <= mebibytes[1]
		}
		if !within("measured/busy", [2]float64{1.5, 3.5}, [2]float64{64, 72}) || !within("measured/idle", [2]float64{0, 0.5}, [2]float64{0, 8}) {
			return fmt.Errorf("busy has %+v, and idle %+v", found["measured/busy"], found["measured/idle"])
		}
		return nil
	})
}

func TestUserBeyondTheNodesIDsIsRefused(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	// The kubelet meets the ID first if there is a token, and else the runtime.
	for _, token := range []string{"true", "false"} {
		s.createPod("token-"+token, "automountServiceAccountToken: "+token+`
securityContext: {runAsUser: 1000660000}
containers: [{name: c, image: registry.test/toolbox:1}]`)
		s.awaitEvent("token-"+token, "runAsUser", "1000660000", "beyond the IDs of this node, which are 0-65536")
	}
}

func TestVolumeInAReadOnlyMountNeedNotSaySo(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.startPodSpec("reader", `containers: [{name: c, image: registry.test/toolbox:1, volumeMounts: [{name: v, mountPath: /v}]}]
volumes: [{name: v, hostPath: {path: /mnt/reference}}]`)
	s.fails("kubectl exec reader -- touch /v/new", "Read-only file system")
}

func TestPullsButNotPodsReachTheHostsLoopback(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	l, err := s.Host.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	local := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: reg.Plain})
	local.Transport = &http.Transport{DialContext: s.Dial}
	server := &http.Server{Handler: local}
	go server.Serve(l) //nolint:errcheck // It ends with Close.
	defer server.Close()

	_, port, _ := net.SplitHostPort(l.Addr().String())
	s.startPodSpec("local", fmt.Sprintf("hostNetwork: true\ncontainers: [{name: c, image: 'localhost:%s/toolbox:1', imagePullPolicy: Always}]", port))
	s.fails("kubectl exec local -- nc 127.0.0.1 "+port, "Connection refused")
}
