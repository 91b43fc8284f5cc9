//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

// A scrape is what /metrics/cadvisor says, by the metrics' names.
type scrape map[string]*dto.MetricFamily

func (s terminal) scrapeCAdvisor() scrape {
	s.t.Helper()
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(s.run("kubectl get --raw /api/v1/nodes/kelp/proxy/metrics/cadvisor") + "\n"))
	check(s.t, err)
	return families
}

// within checks that exactly one series of a metric has these labels, and that its value is in a range.
func (c scrape) within(name string, labels map[string]string, least, most float64) error {
	var values []float64
	for _, m := range c[name].GetMetric() {
		matched := 0
		for _, label := range m.Label {
			if want, ok := labels[label.GetName()]; ok && want == label.GetValue() {
				matched++
			}
		}
		if matched == len(labels) {
			values = append(values, m.GetGauge().GetValue()+m.GetCounter().GetValue())
		}
	}
	if len(values) != 1 || values[0] < least || values[0] > most {
		return fmt.Errorf("%s%v is %v, want one value from %v to %v", name, labels, values, least, most)
	}
	return nil
}

// measuredPod holds 30 MiB, has written 3 MiB and takes data on a port, and has a container that passes its limit.
// In gVisor, the end of that container interrupts nc's accept.
func measuredPod(isolation string) string {
	return fmt.Sprintf(`{%s restartPolicy: Never, terminationGracePeriodSeconds: 0, containers: [
	{name: main, image: registry.test/toolbox:1, resources: {limits: {cpu: 500m, memory: 200Mi}},
		command: [sh, -c, 'head -c 3145728 /dev/urandom >/file; while :; do nc -ll -p 7000 -e dd of=/dev/null; done & %s']},
	{name: hog, image: registry.test/toolbox:1, resources: {limits: {memory: 20Mi}}, command: [sh, -c, '%s']}]}`, isolation, hold(30), hold(100))
}

func TestContainerMetrics(t *testing.T) {
	t.Parallel()
	sharedCluster(t).checkContainerMetrics(map[string]string{"plain": "", "sandboxed": "runtimeClassName: gvisor,"})
}

// checkContainerMetrics runs a pod with each name and isolation.
func (s terminal) checkContainerMetrics(pods map[string]string) {
	s.t.Helper()
	const mebibyte = 1 << 20
	namespace := s.run("echo ${NAMESPACE:-default}")
	for name, isolation := range pods {
		s.createPod(name, strings.ReplaceAll(measuredPod(isolation), "\t", " "))
	}
	for name := range pods {
		s.eventually(fmt.Sprintf(`head -c 100000 /dev/zero | kelp shell -- nc $(kubectl get pod %s -o jsonpath={.status.podIP} | grep .) 7000`, name))
	}
	waitFor(s.t, func() (errs error) {
		c := s.scrapeCAdvisor()
		for name := range pods {
			main := map[string]string{"namespace": namespace, "pod": name, "container": "main", "image": "registry.test/toolbox:1"}
			hog := map[string]string{"namespace": namespace, "pod": name, "container": "hog"}
			link := map[string]string{"namespace": namespace, "pod": name, "container": "", "interface": "eth0"}
			errs = errors.Join(errs,
				c.within("container_cpu_usage_seconds_total", main, 0.001, 30),
				c.within("container_memory_working_set_bytes", main, 30*mebibyte, 100*mebibyte),
				c.within("container_memory_rss", main, 30*mebibyte, 100*mebibyte),
				c.within("container_memory_cache", main, 1, 20*mebibyte),
				c.within("container_fs_usage_bytes", main, 3*mebibyte, 2048*mebibyte),
				c.within("container_spec_memory_limit_bytes", main, 200*mebibyte, 200*mebibyte),
				c.within("container_spec_cpu_quota", main, 50000, 50000),
				c.within("container_oom_events_total", main, 0, 0),
				c.within("container_oom_events_total", hog, 1, 1),
				c.within("container_network_receive_bytes_total", link, 100000, 500000),
				c.within("container_network_transmit_bytes_total", link, 1, 50000))
		}
		return errors.Join(errs, c.within("container_scrape_error", nil, 0, 0))
	})
}
