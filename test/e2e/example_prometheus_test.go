//go:build e2e

package e2e

import (
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"net/url"
	"slices"
	"strings"
	"testing"

	"kelp/test/images"
)

const prometheusPath = "/usr/bin/prometheus"

var fullPrometheus = flag.String("prometheus", "", "a static Prometheus `program` that has Kubernetes discovery")

var debianPrometheus = images.Layer{
	Packages: []string{"prometheus"},
	Except:   []string{"libjs-*", "fonts-*", "node-*", "*perl*", "debconf", "adduser", "passwd", "libpam*", "dpkg", "tar"},
}

// staticNodes is a jq program that stands in for the discovery of nodes, which
// Debian builds its Prometheus without.
const staticNodes = `[.items[] | .status.addresses[0].address as $ip | {targets: [$ip + ":10250"], labels: {
	instance: .metadata.name,
	__meta_kubernetes_node_address_InternalIP: $ip,
	__meta_kubernetes_node_labelpresent_node_role_kubernetes_io_control_plane:
		(.metadata.labels | has("node-role.kubernetes.io/control-plane") | tostring)
}}]`

// query waits until a PromQL expression has a result for just these nodes.
func (s terminal) query(expression string, nodes ...string) {
	s.t.Helper()
	s.with("QUERY="+url.QueryEscape(expression)).eventually(
		`kubectl exec --namespace monitoring deploy/prometheus -- wget -qO- "http://127.0.0.1:9090/api/v1/query?query=$QUERY" |
			jq -r '"[" + ([.data.result[].metric.instance] | unique | join(" ")) + "]"' # `+expression,
		fmt.Sprintf("[%s]", strings.Join(slices.Sorted(slices.Values(nodes)), " ")))
}

func TestExamplePrometheus(t *testing.T) {
	skipUnlessExamples(t, "test-prometheus")
	s := newCluster(t, clusterSpec{flags: "--nodes 2"})
	all := []string{"kelp", "kelp-2"}
	for _, node := range all {
		s.startPodSpec("on-"+node, fmt.Sprintf(`nodeName: %s
containers: [{name: main, image: registry.test/toolbox:1, readinessProbe: {exec: {command: ["true"]}}}]`, node))
	}

	s.step("Debian's, given the nodes", func(s terminal) {
		s.copyExample("prometheus")
		s.run(`nodes=$(kubectl get nodes -o json | jq -c "$1")
			sed -i "s|kubernetes_sd_configs: .*|static_configs: $nodes|" prometheus/prometheus.yml`, staticNodes)
		s.runPrometheus("localhost/prometheus:debian", debianPrometheus)
		s.scrapesAll(all)
	})
	s.step("conda-forge's, which discovers them", func(s terminal) {
		program, err := images.Copy(*fullPrometheus, prometheusPath, 0o755)
		if errors.Is(err, fs.ErrNotExist) {
			s.t.Skip("make test-prometheus needs micromamba to fetch it")
		}
		check(s.t, err)
		s.copyExample("prometheus")
		s.runPrometheus("localhost/prometheus:conda", images.Layer{Files: []images.File{program}})
		s.scrapesAll(all)
	})
}

// runPrometheus applies the example with the program of a layer, for one step.
func (s terminal) runPrometheus(ref string, layer images.Layer) {
	s.t.Helper()
	im := images.Toolbox
	im.Config.Cmd, im.Config.Entrypoint, im.Layers = nil, []string{prometheusPath}, append(slices.Clip(im.Layers), layer)
	archive, err := im.Archive(s.t.Context(), images.OCIArchive, ref)
	check(s.t, err)
	check(s.t, s.CopyFile(archive, "prometheus.tar"))
	s.t.Cleanup(func() {
		if s.t.Failed() {
			s.t.Log(s.try(`exec 2>&1; kubectl logs --namespace monitoring deploy/prometheus --tail 20
				kubectl exec --namespace monitoring deploy/prometheus -- wget -qO- http://127.0.0.1:9090/api/v1/targets |
					jq -r '.data.activeTargets[] | "\(.scrapeUrl) \(.health) \(.lastError)"'`).stdout)
		}
		s.run("kubectl delete --namespace monitoring deployment prometheus --cascade foreground --ignore-not-found")
	})
	s.run(`kelp image load prometheus.tar
		sed -i "s|image: .*|image: $1|" prometheus/deployment.yaml
		kubectl apply --kustomize prometheus`, ref)
	s.awaitRollout("--namespace monitoring deployment/prometheus")
}

// scrapesAll waits for a figure of each component. The first node has the control plane.
func (s terminal) scrapesAll(all []string) {
	s.t.Helper()
	for _, expression := range []string{
		`apiserver_request_total{job="apiserver"} > 0`,
		`workqueue_adds_total{job="apiserver", name="replicaset"} > 0`,
		`scheduler_schedule_attempts_total{job="apiserver", result="scheduled"} > 0`,
		`etcd_server_proposals_committed_total{job="etcd"} > 0`,
	} {
		s.query(expression, all[0])
	}
	for _, expression := range []string{
		`kubelet_running_pods{job="kubelet"} > 0`,
		`kubeproxy_sync_proxy_rules_duration_seconds_count{job="kubelet"} > 0`,
		`node_memory_working_set_bytes{job="resource"} > 0`,
		`container_memory_working_set_bytes{job="resource", container="main"} > 0`,
		`container_cpu_usage_seconds_total{job="resource", container="main"}`,
		`container_memory_rss{job="cadvisor", container="main"} > 0`,
		`prober_probe_total{job="probes", result="successful"} > 0`,
		`containerd_cri_container_start_seconds_count{job="containerd"} > 0`,
		`coredns_dns_requests_total{job="coredns"} > 0`,
	} {
		s.query(expression, all...)
	}
	s.query(`count by (instance) (up == 1) == count by (instance) (up)`, all...)
}
