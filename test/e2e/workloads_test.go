//go:build e2e

package e2e

import (
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"kelp/test/testca"
)

func TestNode(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.equals("kubectl get nodes -l kubernetes.io/running-in-user-namespace=true -o name", "node/kelp")
	s.equals("kubectl get node kelp -o jsonpath={.status.nodeInfo.runningInUserNamespace}", "true")
	s.prints("kubectl get node kelp -o jsonpath={.status.nodeInfo.kubeletVersion}", "v1.37.")
	s.prints("kubectl get node kelp -o jsonpath={.status.nodeInfo.containerRuntimeVersion}", "containerd://", "2.")
	s.prints("kubectl version -o json | jq -r .serverVersion.gitVersion", "v1.37.")
	s.equals("kubectl get --raw /readyz", "ok")
	s.prints("kelp shell -- nft list tables", "kube-proxy")
}

func TestDeploymentIsReachedByNameAndRollsOver(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.apply(`apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      containers:
      - name: web
        image: registry.test/nginx:1
        ports: [{name: http, containerPort: 80}]
        readinessProbe: {httpGet: {port: http}, periodSeconds: 1, timeoutSeconds: 10}
`)
	s.run("kubectl expose deployment web --port 80 --target-port http")
	s.startPod("client", "registry.test/toolbox:1")
	s.awaitRollout("deployment/web")
	for _, name := range []string{"web", "web.$NAMESPACE", "web.$NAMESPACE.svc.cluster.local"} {
		s.eventually("kubectl exec client -- timeout 5 wget -qO- "+name, "Welcome to nginx")
	}
	s.eventually("kubectl logs -l app=web", `"GET / HTTP/1.1" 200`)

	s.run(`kubectl patch deployment web --type json -p '[
		{"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": "registry.test/server:1"},
		{"op": "replace", "path": "/spec/template/spec/containers/0/ports/0/containerPort", "value": 8080}]'`)
	s.awaitRollout("deployment/web")
	s.eventually(`[ "$(kubectl get pods -l app=web -o jsonpath={..spec.containers[0].image})" = "registry.test/server:1 registry.test/server:1" ]`)
	// Each new pod answers with its name, and sees the client's own address.
	client := s.podIP("client")
	var answers []string
	for pod := range strings.FieldsSeq(s.run("kubectl get pods -l app=web -o jsonpath={..metadata.name}")) {
		answers = append(answers, pod+" "+client)
	}
	s.eventually("kubectl exec client -- sh -ec 'for i in $(seq 20); do timeout 5 wget -qO- web; done'", answers...)
}

func (s terminal) podIP(name string) string {
	s.t.Helper()
	return s.run("kubectl get pod $1 -o jsonpath={.status.podIP}", name)
}

func TestExecLogsCopyAndPortForward(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.startPod("server", "registry.test/server:1")
	for name, kubectl := range map[string]string{"stock": "kubectl", "built-in": "kelp kubectl -n $NAMESPACE"} {
		s.step(name, func(s terminal) {
			s.eventually(kubectl+" logs server", "listening")

			s.equals("echo quiet | "+kubectl+" exec -i server -- tr a-z A-Z", "QUIET")
			if r := s.fails(kubectl+" exec server -- sh -c 'echo oops >&2; exit 7'", "oops"); r.code != 7 {
				s.t.Errorf("%v\nwant exit 7", r)
			}
			s.useShell(kubectl + " exec -it server -- sh")

			s.run(`cd $(mktemp -d); head -c 3000000 /dev/urandom >sent
				` + kubectl + ` cp sent server:/tmp/file
				` + kubectl + ` cp server:/tmp/file received
				cmp sent received`)

			forward := s.start(kubectl + " port-forward server :8080")
			address := regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(forward.await("-> 8080"))
			if got := s.fetch("http://" + address); !strings.HasPrefix(got, "server ") {
				s.t.Errorf("the forwarded port answered %q", got)
			}
		})
	}
}

// fetch gets a page as the user, from their host.
func (s terminal) fetch(url string) string {
	s.t.Helper()
	client := s.HTTPClient()
	client.Timeout = patience
	response, err := client.Get(url)
	check(s.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	check(s.t, err)
	return string(body)
}

func TestJobRunsToCompletionAndCrashesAreRestarted(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.run("kubectl create job sum --image registry.test/toolbox:1 -- expr 20 + 22")
	s.run("kubectl run crash --image registry.test/toolbox:1 -- sh -c 'exit 3'")
	s.await("--for=condition=Complete job/sum")
	s.equals("kubectl logs job/sum", "42")
	s.await("--for=jsonpath={.status.containerStatuses[0].lastState.terminated.exitCode}=3 pod/crash")
}

func TestHelmChart(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	for _, name := range []string{"Chart.yaml", "values.yaml", "templates/site.yaml", "templates/test.yaml"} {
		check(t, s.CopyFile("testdata/chart/"+name, "chart/"+name))
	}
	s.run("helm install blog ./chart --wait --set greeting=first")
	s.prints("helm test blog --logs", "Succeeded", "first")
	s.run("helm upgrade blog ./chart --wait --set greeting=second")
	s.eventually("kubectl get --raw /api/v1/namespaces/$NAMESPACE/services/blog:80/proxy/", "second")
	s.prints("kubectl get deployments,services,pods -l app=blog -o name", "pod/")
	s.run("helm uninstall blog")
	s.eventually(`left=$(kubectl get deployments,services,pods -l app=blog -o name); [ -z "$left" ]`)
}

func TestWebhookAndAggregatedAPIInAPod(t *testing.T) {
	// Not parallel: while an API is registered and down, no namespace can be
	// deleted and Helm's discovery fails.
	s := sharedCluster(t)
	namespace := s.run("echo $NAMESPACE")
	cert, err := testca.Issue("extension." + namespace + ".svc")
	check(t, err)
	s.run(`kubectl create secret tls extension --cert <(echo "$1") --key <(echo "$2")`, cert.Cert, cert.Key)
	s.startPodSpec("extension", `
containers:
- name: server
  image: registry.test/server:1
  readinessProbe: {httpGet: {port: 8080}, periodSeconds: 1, timeoutSeconds: 10}
  volumeMounts: [{name: tls, mountPath: /tls}]
volumes: [{name: tls, secret: {secretName: extension}}]`)
	s.run("kubectl expose pod extension --port 443 --target-port 8443")

	t.Cleanup(func() {
		s.try("kubectl delete apiservice/v1.greetings.example.com mutatingwebhookconfiguration/extension")
	})
	s.apply(fmt.Sprintf(`apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: extension}
webhooks:
- name: admit.example.com
  admissionReviewVersions: [v1]
  sideEffects: None
  timeoutSeconds: 30
  namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: %[1]s}}
  rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [configmaps]}]
  clientConfig: {caBundle: %[2]s, service: {namespace: %[1]s, name: extension, path: /admit}}
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1.greetings.example.com}
spec:
  group: greetings.example.com
  version: v1
  groupPriorityMinimum: 1000
  versionPriority: 10
  caBundle: %[2]s
  service: {namespace: %[1]s, name: extension}
`, namespace, base64.StdEncoding.EncodeToString([]byte(cert.CA))))

	s.eventually("kubectl create configmap allowed --dry-run=server -o yaml", "admitted-by: extension")
	s.fails("kubectl create configmap forbidden", "the test webhook refuses that name")

	s.await("--for=condition=Available apiservice/v1.greetings.example.com")
	me := s.run("kubectl auth whoami -o jsonpath={.status.userInfo.username}")
	s.eventually("kubectl get greeting hello -o jsonpath='{.servedBy} greets {.user}'", "extension greets "+me)
}

func TestPodsReachOtherHosts(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	far := newHost(t)
	serveHTTP(t, far, ":80", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, "TCP from "+r.RemoteAddr)
	}))
	// busybox's UDP client is nslookup.
	resolver, err := far.ServeDNS(":53")
	check(t, err)
	defer resolver.Close()
	resolver.Set("only-here.test", reg.Host.IPv4)

	s.startPod("client", "registry.test/toolbox:1")
	s.prints("kubectl exec client -- wget -qO- "+far.DNSName(), "TCP from "+s.Host.IPv4.String()+":")
	s.eventually("kubectl exec client -- nslookup -type=a only-here.test. "+far.IPv4.String(), reg.Host.IPv4.String())
	s.eventually("! kubectl exec client -- nslookup -type=a only-here.test.", "NXDOMAIN")
}
