//go:build e2e

package chaos

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

var podCount = flag.Int("pods", 1000, "how many pods come and go in each of the two passes")

// usage is what one process holds.
type usage struct{ kilobytes, descriptors int }

func (u usage) String() string {
	return fmt.Sprintf("%5.1f MB, %3d descriptors", float64(u.kilobytes)/1024, u.descriptors)
}

// usage fails the test if a component has been restarted since it had its PID.
func (u *user) usage(pids map[string]int) map[string]usage {
	u.t.Helper()
	all := map[string]usage{}
	for name, pid := range pids {
		dir := u.Host.ProcDir(pid)
		status, err := os.ReadFile(dir + "/status")
		check(u.t, err)
		_, rest, _ := strings.Cut(string(status), "RssAnon:")
		now := usage{descriptors: len(names(dir + "/fd"))}
		if _, err := fmt.Sscan(rest, &now.kilobytes); err != nil || now.descriptors == 0 {
			u.t.Fatalf("cannot measure the %s: %v, %v", name, now, err)
		}
		all[name] = now
	}
	return all
}

// restTime lets each process finish with the pods, and release that memory. The API
// server's history of changes to pods stays: only a later change shortens it.
const restTime = 150 * time.Second

// restingUsage is the least that each component holds while the cluster rests. A
// single look may catch garbage, and so leave room for a leak to hide in.
func (u *user) restingUsage(pids map[string]int) map[string]usage {
	u.t.Helper()
	least := u.usage(pids)
	for began := time.Now(); time.Since(began) < restTime; time.Sleep(time.Second) {
		for name, now := range u.usage(pids) {
			least[name] = usage{min(least[name].kilobytes, now.kilobytes), min(least[name].descriptors, now.descriptors)}
		}
	}
	return least
}

// saveHeaps writes heap profiles to the test's artifacts, where go test -artifacts
// keeps them. go tool pprof -diff_base then shows what a pass has added.
func (u *user) saveHeaps(prefix string) {
	u.t.Helper()
	for name, server := range map[string]string{"control-plane": "", "node": "/api/v1/nodes/kelp/proxy"} {
		profile, err := u.Run(u.t.Context(), "kelp", "kubectl", "get", "--raw", server+"/debug/pprof/heap?gc=1")
		check(u.t, err)
		check(u.t, os.WriteFile(filepath.Join(u.t.ArtifactDir(), prefix+name+".pprof"), []byte(profile), 0o644))
	}
}

// comeAndGo runs pods to their end and deletes them, twenty at a time.
func (u *user) comeAndGo(prefix string, count int) {
	const batch = 20
	t := u.t
	for done := 0; done < count; done += batch {
		for i := done; i < min(done+batch, count); i++ {
			pod := idlePod(fmt.Sprint(prefix, i))
			pod.Spec.RestartPolicy, pod.Spec.Containers[0].Command = corev1.RestartPolicyNever, []string{"true"}
			pod.Spec.HostUsers = new(i%10 != 0)
			u.createPod(pod)
		}
		await(t, "the pods to succeed", func() error {
			left, err := u.api.pods.List(t.Context(), metav1.ListOptions{FieldSelector: "status.phase!=Succeeded", Limit: 1})
			if err == nil && len(left.Items) > 0 {
				err = fmt.Errorf("pod %s: %+v", left.Items[0].Name, left.Items[0].Status)
			}
			return err
		})
		await(t, "the pods to be deleted", func() error {
			return u.api.pods.DeleteCollection(t.Context(), metav1.DeleteOptions{}, metav1.ListOptions{})
		})
		await(t, "the pods to go", func() error { return u.hasOnly() })
		if (done+batch)%200 == 0 {
			t.Logf("%s%d have gone", prefix, done+batch)
		}
	}
}

// The first pass fills the caches that have a bound. What the second adds to
// that, every later one would add too.
func TestPodsComeAndGo(t *testing.T) {
	u := newUser(t, "erin")
	u.create("")
	pids := map[string]int{}
	for _, c := range u.status().Components {
		pids[c.Name] = c.PID
	}
	if pids["control-plane"] == 0 || pids["containerd"] == 0 || pids["node"] == 0 {
		t.Fatalf("kelp status lacks a component: %v", pids)
	}
	empty := u.steadyFootprint()
	// The first pod pulls the image, and opens what all later ones share.
	u.comeAndGo("opener-", 1)
	u.awaitFootprint(empty)
	fresh := u.usage(pids)

	pass := func(prefix string) map[string]usage {
		u.comeAndGo(prefix, *podCount)
		rested := u.restingUsage(pids)
		u.saveHeaps(prefix)
		u.awaitFootprint(empty)
		u.awaitFreeBlocks()
		t.Logf("at rest: %v", rested)
		return rested
	}
	first, second := pass("first-"), pass("second-")
	var errs []error
	for _, name := range slices.Sorted(maps.Keys(pids)) {
		t.Logf("%-14s at first %v; after one pass %v; after two %v", name, fresh[name], first[name], second[name])
		if second[name].kilobytes > first[name].kilobytes*105/100+2<<10 || second[name].descriptors > min(fresh[name].descriptors+10, first[name].descriptors+2) {
			errs = append(errs, fmt.Errorf("the %s keeps growing", name))
		}
	}
	check(t, errors.Join(errs...))
}
