//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"kelp/test/images"
)

var mixin = flag.String("mixin", "", "a `folder` with kubernetes-mixin")

// noData are the series that a node without cgroups cannot have, with the reasons.
var noData = map[*regexp.Regexp]string{
	regexp.MustCompile(`container_cpu_cfs_`):              "only a cgroup throttles",
	regexp.MustCompile(`container_fs_(reads|writes)_`):    "only a cgroup counts reads and writes for each disk",
	regexp.MustCompile(`node_memory_Mem|:node_cpu:ratio`): "it is about the machine, and needs the node exporter",
}

const stateMetrics = `apiVersion: v1
kind: ServiceAccount
metadata: {name: state}
---
apiVersion: v1
kind: Service
metadata: {name: state}
spec: {selector: {run: state}, ports: [{port: 8080}]}
---
apiVersion: v1
kind: Pod
metadata: {name: state, labels: {run: state}}
spec:
  serviceAccountName: state
  containers:
  - name: main
    image: localhost/state:1
    command: [/kube-state-metrics, "--resources=nodes,pods,replicasets,deployments,resourcequotas"]`

const shownWorkload = `---
apiVersion: v1
kind: Namespace
metadata: {name: $MODE}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: quota, namespace: $MODE}
spec: {hard: {requests.cpu: 1, requests.memory: 1Gi, limits.cpu: 2, limits.memory: 2Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: $MODE}
spec:
  selector: {matchLabels: &labels {app: web}}
  template:
    metadata: {labels: *labels}
    spec: {$ISOLATION containers: [{name: main, image: "registry.test/server:1", readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1},
      resources: {requests: {cpu: 50m, memory: 50Mi}, limits: {cpu: 500m, memory: 200Mi}}}]}`

// TestDashboards asks a Prometheus, set up by examples/prometheus, what kubernetes-mixin's
// compute-resources dashboards would, about an ordinary pod and a gVisor one.
func TestDashboards(t *testing.T) {
	if *mixin == "" {
		t.Skip("make test-dashboards runs this")
	}
	prometheus, err := images.Copy(*fullPrometheus, prometheusPath, 0o755)
	if err != nil {
		t.Fatalf("make test-dashboards needs micromamba to fetch Prometheus: %v", err)
	}
	var dashboards struct {
		Rules       json.RawMessage
		Expressions map[string][]string
	}
	evaluated, err := exec.Command("jsonnet", "-J", *mixin, "testdata/dashboards.jsonnet").Output()
	check(t, err)
	check(t, json.Unmarshal(evaluated, &dashboards))

	s := newCluster(t, clusterSpec{})
	all := []mode{noIsolation, {name: "gvisor", spec: "runtimeClassName: gvisor,"}}
	s.apply(inEach(all, shownWorkload))
	s.runStateMetrics()
	s.copyExample("prometheus")
	s.write("prometheus/rules.yml", string(dashboards.Rules))
	s.run(`cd prometheus
		sed -i 's/scrape_interval: .*/scrape_interval: 5s\n  evaluation_interval: 5s/' prometheus.yml
		sed -i 's/files: \[/&rules.yml, /' kustomization.yaml
		cat >>prometheus.yml <<<"$1"`, `
  - {job_name: kube-state-metrics, static_configs: [{targets: ["state.default:8080"]}]}
rule_files: [rules.yml]`)
	s.runPrometheus("localhost/prometheus:conda", images.Layer{Files: []images.File{prometheus}})
	s.start("kubectl port-forward --namespace monitoring deployment/prometheus 9090").await("Forwarding")

	for _, m := range all {
		s.step(m.name, func(s terminal) {
			s.awaitRollout("deployment/web --namespace " + m.name)
			variables := strings.NewReplacer("$cluster", "", "$__rate_interval", "1m", "$node", "kelp", "$type", "deployment", "$workload", "web",
				"$namespace", m.name, "$pod", s.run(`kubectl get pods --namespace "$1" -o jsonpath={.items[0].metadata.name}`, m.name))
			var answered int
			var excused map[string][]string
			waitFor(s.t, func() (errs error) {
				answered, excused = 0, map[string][]string{}
				for _, name := range slices.Sorted(maps.Keys(dashboards.Expressions)) {
					for _, expression := range dashboards.Expressions[name] {
						if reason := whyNoData(expression); reason != "" {
							excused[reason] = append(excused[reason], name)
						} else if err := s.hasData(s.t.Context(), variables.Replace(expression)); err != nil {
							errs = errors.Join(errs, fmt.Errorf("%s: %w", name, err))
						} else {
							answered++
						}
					}
				}
				return errs
			})
			if s.t.Logf("%d expressions return data", answered); answered < 100 {
				s.t.Error("that is too few: has the mixin moved them?")
			}
			for reason, names := range excused {
				s.t.Logf("%d cannot, since %s: %s", len(names), reason, strings.Join(names, ", "))
			}
		})
	}
}

func whyNoData(expression string) string {
	for series, reason := range noData {
		if series.MatchString(expression) {
			return reason
		}
	}
	return ""
}

func (s terminal) runStateMetrics() {
	s.t.Helper()
	path, err := exec.LookPath("kube-state-metrics")
	check(s.t, err)
	program, err := images.Copy(path, "/kube-state-metrics", 0o755)
	check(s.t, err)
	archive, err := images.Image{Layers: []images.Layer{{Files: []images.File{program}}}}.Archive(s.t.Context(), images.OCIArchive, "localhost/state:1")
	check(s.t, err)
	check(s.t, s.CopyFile(archive, "state.tar"))
	s.run(`kelp image load state.tar
		kubectl create clusterrole state --verb list,watch --resource nodes,pods,replicasets,deployments,resourcequotas
		kubectl create clusterrolebinding state --clusterrole state --serviceaccount default:state`)
	s.apply(stateMetrics)
}

// hasData fails unless an expression gives at least one number. It asks through a forwarded port.
func (s terminal) hasData(ctx context.Context, expression string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://127.0.0.1:9090/api/v1/query?query="+url.QueryEscape(expression), nil)
	if err != nil {
		return err
	}
	response, err := s.HTTPClient().Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	if err == nil && !finiteSample.Match(answer) {
		err = fmt.Errorf("got %s for %s", answer, expression)
	}
	return err
}

// finiteSample is a time and a value in Prometheus' JSON, of a vector or a scalar.
var finiteSample = regexp.MustCompile(`\[[0-9.]+,"-?[0-9]`)
