//go:build e2e

package e2e

import (
	"fmt"
	"testing"
)

func TestNoCgroupsMetricsAndAutoscaling(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	// busy is little enough to leave the machine to other tests.
	s.apply(fmt.Sprintf(`apiVersion: apps/v1
kind: Deployment
metadata: {name: app}
spec:
  selector: {matchLabels: &labels {app: app}}
  template:
    metadata: {labels: *labels}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
      - name: busy
        image: registry.test/toolbox:1
        command: [sh, -c, 'while :; do head -c 10000000 /dev/zero | sha256sum >/dev/null; sleep 0.5; done']
        resources: {requests: {cpu: 1m}}
      - {name: large, image: registry.test/toolbox:1, command: [sh, -c, '%s'], resources: {requests: {cpu: 1m}}}`, hold(50)))
	s.run("kubectl autoscale deployment app --cpu 50% --max 2")

	waitFor(t, func() error {
		r := s.try("kubectl top pod -l app=app --containers --no-headers")
		var pod string
		var busyCPU, busyMiB, largeCPU, largeMiB int
		_, err := fmt.Sscanf(r.stdout, "%s busy %dm %dMi \n%s large %dm %dMi", &pod, &busyCPU, &busyMiB, &pod, &largeCPU, &largeMiB)
		if err != nil || busyCPU < 5 || busyMiB > 10 || largeCPU > 1 || largeMiB < 50 || largeMiB > 60 {
			return fmt.Errorf("%v\nwant one busy container and one of 50 MiB (%v)", r, err)
		}
		return nil
	})
	s.eventually("kubectl top node --no-headers | grep -E '^kelp +[1-9][0-9]*m +[0-9]+% +[1-9][0-9]*Mi'")
	s.equals("kubectl top pod -l app=other", "")
	s.eventually("kubectl get pods.metrics.k8s.io", "WINDOW", "app-")
	s.eventually("kubectl get deployment app -o jsonpath={.spec.replicas}", "2")

	s.step("only those who may view a namespace see its figures", func(s terminal) {
		s.fails("kubectl top pod --as eve", "forbidden")
		s.run("kubectl create rolebinding eve --clusterrole view --user eve")
		s.eventually("kubectl top pod --as eve", "app-")
		s.fails("kubectl top pod --as eve -A", "forbidden")
	})
}
