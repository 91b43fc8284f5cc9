package metrics

import (
	"bytes"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
)

// subject is a container, or, if zero, the node.
type subject struct{ namespace, pod, container string }

// point is what a kubelet says of one subject.
type point struct {
	at, started time.Time
	cpuSeconds  float64
	workingSet  float64
}

// reading is one answer of a kubelet.
type reading map[subject]point

func parseReading(text []byte) (reading, error) {
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(text))
	if err != nil {
		return nil, err
	}
	r := reading{}
	for name, family := range families {
		for _, m := range family.GetMetric() {
			labels := map[string]string{}
			for _, label := range m.GetLabel() {
				labels[label.GetName()] = label.GetValue()
			}
			who := subject{labels["namespace"], labels["pod"], labels["container"]}
			p := r[who]
			switch name {
			case "node_cpu_usage_seconds_total", "container_cpu_usage_seconds_total":
				p.at, p.cpuSeconds = time.UnixMilli(m.GetTimestampMs()), m.GetCounter().GetValue()
			case "node_memory_working_set_bytes", "container_memory_working_set_bytes":
				p.workingSet = m.GetGauge().GetValue()
			case "container_start_time_seconds":
				p.started = time.UnixMilli(int64(m.GetGauge().GetValue() * 1000))
			default:
				continue
			}
			r[who] = p
		}
	}
	return r, nil
}

// usage is what a subject used in a window that ends at a time.
type usage struct {
	at     time.Time
	window time.Duration
	list   corev1.ResourceList
}

// minWindow keeps the kernel's 10 ms ticks from showing as noise.
const minWindow = time.Second

// between returns the usage of each subject that has run for long enough.
func between(earlier, later reading) map[subject]usage {
	all := map[subject]usage{}
	for who, now := range later {
		before, seen := earlier[who]
		if !seen || !before.started.Equal(now.started) {
			before = point{at: now.started}
		}
		window, used := now.at.Sub(before.at), now.cpuSeconds-before.cpuSeconds
		if before.at.IsZero() || window < minWindow || used < 0 {
			continue
		}
		all[who] = usage{now.at, window, corev1.ResourceList{
			corev1.ResourceCPU:    *resource.NewScaledQuantity(int64(used/window.Seconds()*1e9), resource.Nano),
			corev1.ResourceMemory: *resource.NewQuantity(int64(now.workingSet), resource.BinarySI),
		}}
	}
	return all
}
