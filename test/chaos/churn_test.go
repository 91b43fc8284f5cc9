//go:build e2e

package chaos

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

var podCount = flag.Int("pods", 1000, "how many pods come and go")

// usage is what one component holds.
type usage struct{ pid, megabytes, descriptors int }

func (u *user) usage() map[string]usage {
	u.t.Helper()
	all := map[string]usage{}
	for _, c := range u.status().Components {
		dir := u.Host.ProcDir(c.PID)
		status, err := os.ReadFile(dir + "/status")
		check(u.t, err)
		_, rest, _ := strings.Cut(string(status), "RssAnon:")
		var kilobytes int
		_, err = fmt.Sscan(rest, &kilobytes)
		check(u.t, err)
		all[c.Name] = usage{c.PID, kilobytes >> 10, len(names(dir + "/fd"))}
	}
	return all
}

func TestPodsComeAndGo(t *testing.T) {
	const batch = 10
	u := newUser(t, "erin")
	u.create("")
	comeAndGo := func(first, count int) {
		for i := first; i < first+count; i++ {
			pod := idlePod(fmt.Sprint("pod-", i))
			pod.Spec.RestartPolicy, pod.Spec.Containers[0].Command = corev1.RestartPolicyNever, []string{"true"}
			pod.Spec.HostUsers = new(i%batch != 0)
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
	}
	empty := u.steadyFootprint()
	// The first pod pulls the image, and opens what all later ones share.
	comeAndGo(0, 1)
	u.awaitFootprint(empty)
	before := u.usage()

	for done := 0; done < *podCount; done += batch {
		comeAndGo(1+done, min(batch, *podCount-done))
		if (done+batch)%100 == 0 {
			t.Logf("after %d pods: %v", done+batch, u.usage())
		}
	}
	u.awaitFootprint(empty)
	u.awaitFreeBlocks()
	var after map[string]usage
	defer func() {
		for name, was := range before {
			t.Logf("%-14s %4d MB -> %4d MB, %4d -> %4d descriptors", name, was.megabytes, after[name].megabytes, was.descriptors, after[name].descriptors)
		}
	}()
	await(t, "memory and descriptors to be given back", func() error {
		after = u.usage()
		var errs []error
		for name, was := range before {
			// Caches keep the last minutes' changes, and events last an hour.
			if now := after[name]; now.pid != was.pid || now.megabytes > was.megabytes*3/2+10 || now.descriptors > was.descriptors+10 {
				errs = append(errs, fmt.Errorf("%s has %+v, and had %+v", name, now, was))
			}
		}
		return errors.Join(errs...)
	})
}
