package metrics

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	listers "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
)

// answer is that of a node that uses 2 cores, with a container that has used
// half a core since it started.
func answer(started time.Time) []byte {
	now := time.Now()
	return fmt.Appendf(nil, `# TYPE container_cpu_usage_seconds_total counter
container_cpu_usage_seconds_total{container="c",namespace="n",pod="p"} %[2]f %[1]d
# TYPE container_memory_working_set_bytes gauge
container_memory_working_set_bytes{container="c",namespace="n",pod="p"} 1.048576e+06 %[1]d
# TYPE container_start_time_seconds gauge
container_start_time_seconds{container="c",namespace="n",pod="p"} %[3]d
# TYPE node_cpu_usage_seconds_total counter
node_cpu_usage_seconds_total %[4]f %[1]d
# TYPE pod_cpu_usage_seconds_total counter
pod_cpu_usage_seconds_total{namespace="n",pod="p"} 9 %[1]d
`, now.UnixMilli(), now.Sub(started).Seconds()/2, started.Unix(), float64(now.UnixMilli()%1e9)/500)
}

func TestKubeletsAreReadOnDemand(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		started := time.Now()
		var reads atomic.Int32
		k := newKubelets(func(_ context.Context, node string) ([]byte, error) {
			if node == "down" {
				return nil, errors.New("refused")
			}
			reads.Add(1)
			return answer(started), nil
		})
		for _, step := range []struct {
			what        string
			wait        time.Duration
			restartedAt time.Duration
			reads       int32
			window      time.Duration
		}{
			{"first", time.Hour, 0, 2, 1100 * time.Millisecond},
			{"again at once", time.Second, 0, 0, 1100 * time.Millisecond},
			{"as an autoscaler asks", 13900 * time.Millisecond, 0, 1, 14900 * time.Millisecond},
			{"after a restart", 15 * time.Second, 4 * time.Second, 1, 4 * time.Second},
			{"much later", time.Hour, 0, 2, 1100 * time.Millisecond},
		} {
			time.Sleep(step.wait)
			if step.restartedAt > 0 {
				started = time.Now().Add(-step.restartedAt)
			}
			all := k.usage(t.Context(), []string{"up", "down"})
			node, c := all["up"][subject{}], all["up"][subject{"n", "p", "c"}]
			near := func(u usage, milli int64) bool {
				return max(u.list.Cpu().MilliValue()-milli, milli-u.list.Cpu().MilliValue()) <= 1
			}
			if n := reads.Swap(0); n != step.reads || len(all["down"]) > 0 || len(all["up"]) != 2 ||
				!near(node, 2000) || !near(c, 500) || c.list.Memory().String() != "1Mi" || c.window != step.window {
				t.Errorf("%s: %d reads gave %v", step.what, n, all)
			}
		}
	})
}

func TestAPodIsReportedWholeOrNotAtAll(t *testing.T) {
	now := time.Now()
	running := corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: metav1.NewTime(now)}}
	pod := &corev1.Pod{Status: corev1.PodStatus{
		InitContainerStatuses: []corev1.ContainerStatus{{Name: "done"}, {Name: "sidecar", State: running}},
		ContainerStatuses:     []corev1.ContainerStatus{{Name: "app", State: running}},
	}}
	app, sidecar, fresh := subject{container: "app"}, subject{container: "sidecar"}, usage{at: now.Add(time.Second)}
	if m, ok := podMetrics(pod, map[subject]usage{app: fresh, sidecar: fresh}); !ok || len(m.Containers) != 2 {
		t.Errorf("with both: %v", m)
	}
	if _, ok := podMetrics(pod, map[subject]usage{app: fresh}); ok {
		t.Error("reported without its sidecar")
	}
	if _, ok := podMetrics(pod, map[subject]usage{app: {at: now.Add(-time.Second)}, sidecar: fresh}); ok {
		t.Error("reported with an earlier container's figures")
	}
}

func TestAnAnswerHasALimit(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		size := 2 * maxAnswer
		switch r.URL.Path {
		case "/api/v1/nodes/full/proxy/metrics/resource":
			size = maxAnswer
		case "/api/v1/nodes/failing/proxy/metrics/resource":
			w.WriteHeader(http.StatusInternalServerError)
		}
		_, _ = w.Write(make([]byte, size))
	}))
	defer server.Close()
	fetch, err := fetchThrough(&rest.Config{Host: server.URL})
	if err != nil {
		t.Fatal(err)
	}
	if text, err := fetch(t.Context(), "full"); err != nil || len(text) != maxAnswer {
		t.Errorf("at the limit: %d bytes, %v", len(text), err)
	}
	if _, err := fetch(t.Context(), "over"); err == nil || !strings.Contains(err.Error(), "larger than 8 MiB") {
		t.Errorf("past the limit: %v", err)
	}
	if text, err := fetch(t.Context(), "failing"); err == nil || len(text) > maxAnswer {
		t.Errorf("a long refusal: %d bytes, failed: %t", len(text), err != nil)
	}
}

func TestDeletedNodesAreForgotten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		nodes := cache.NewIndexer(cache.MetaNamespaceKeyFunc, nil)
		kept, deleted := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "kept"}}, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "deleted"}}
		s := &source{nodes: listers.NewNodeLister(nodes), kubelets: newKubelets(func(context.Context, string) ([]byte, error) { return answer(time.Now()), nil })}
		if err := errors.Join(nodes.Add(kept), nodes.Add(deleted)); err != nil {
			t.Fatal(err)
		}
		s.usage(t.Context(), []string{"kept", "deleted"})
		if err := nodes.Delete(deleted); err != nil {
			t.Fatal(err)
		}
		s.usage(t.Context(), nil)
		if len(s.kubelets.nodes) != 1 || s.kubelets.nodes["kept"] == nil {
			t.Errorf("remembered: %v", s.kubelets.nodes)
		}
	})
}
