//go:build e2e

package e2e

import (
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"strings"
	"syscall"
	"testing"

	"kelp/test/testca"
)

// get fetches a page, and fails if there is none soon.
const get = "curl -fsS --max-time 20 "

// awaitNothingConnected waits until no trace of kelp connect is left on the host or in the cluster.
func (s terminal) awaitNothingConnected() {
	s.t.Helper()
	s.eventually(`! pgrep -u "$(id -u)" -x kelp-connect || exit 1
		left=$(kelp shell -- sh -c 'ip link; ls /run/kelp/cni/pods; cat /run/kelp/cni/leases/*'; kubectl get nodes,endpointslices -A -o yaml)
		! grep -E 'pod-h|kelp/diverted|kelp/connected' <<<"$left"`)
}

func TestConnect(t *testing.T) {
	t.Parallel()
	s := newFirstHost(t, clusterSpec{config: "network: {dualStack: true}\n"})
	worker := s.addWorker("bob", clusterSpec{})
	s.run("kubectl create namespace shop")
	s.eventually("kubectl -n shop get serviceaccount default")
	s.run("kubectl -n shop run db --image registry.test/postgres:1 --env POSTGRES_PASSWORD=secret --port 5432 --expose")
	s.startServerOn(worker.Host.Name, "web")
	s.startServerOn("kelp", "client")
	s.apply(`{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {selector: {run: web}, ipFamilyPolicy: PreferDualStack, ports: [{port: 80, targetPort: 8080}]}}`)
	s.awaitReach("client", "web")
	s.run("kubectl exec web -c server -- cat /bin/server >server; chmod +x server")

	s.step("programs reach the cluster and the outside", connectedProgramsReachEverything)
	s.step("the program is the user's own", connectedProgramsAreTheUsers)
	s.step("localhost", connectedLocalhost)
	s.step("the node gains nothing", connectedProgramsAreShielded)
	s.step("policies", connectedProgramsFollowPolicies)
	s.step("a program serves a Service", connectedProgramsServe)
	s.step("a program serves a Service with no selector", connectedProgramsServeInPlaceOfEndpoints)
	s.step("a program serves a webhook", connectedProgramsServeWebhooks)
	s.step("the proxy", proxyReachesTheCluster)
	s.step("refusals", func(s terminal) {
		s.fails("kelp connect -n nowhere -- true", "--namespace", `"nowhere"`)
		s.fails("kelp connect -l 'a b=c' -- true", "--labels", "a b")
		s.fails("kelp connect --serve nothing -- true", "--serve", `"nothing"`)
		s.fails("kelp connect --serve kubernetes -- true", "the API's own")
		s.fails("kelp connect -p 0 -- true", "--publish", "65535")
		s.fails("kelp connect -- kelp up", "another shell")
		worker.in(s.t).fails("kelp connect -- true", "is a worker")
		s.awaitNothingConnected()
	})
	s.step("the cluster stops under its programs", func(s terminal) {
		program, proxy := s.start("exec kelp connect --serve web -- ./server"), s.start("exec kelp proxy")
		program.await("listening")
		proxy.await("listens")
		s.run("kelp down")
		program.await("the cluster's network is gone")
		if code := proxy.wait(); code != 1 || !strings.Contains(proxy.output(), "network is gone") {
			s.t.Errorf("the proxy ended with %d: %s", code, proxy.output())
		}
		s.fails("kelp connect -- true", "kelp up")
		s.run(upCommand)
		s.eventually("kelp connect -- "+get+"web", "web ")
		check(s.t, program.SignalGroup(syscall.SIGTERM))
		s.awaitNothingConnected()
	})
}

func TestConnectWithASingleID(t *testing.T) {
	t.Parallel()
	s := singleID.join(t)
	s.startPod("client", "registry.test/toolbox:1")
	s.write("www/index.html", "from the host")
	s.run("kubectl create service clusterip site --tcp 80")
	s.start("exec kelp connect -n $NAMESPACE --serve site -- busybox httpd -f -h www")
	s.eventually("kubectl exec client -- timeout 5 wget -qO- site", "from the host")
	s.equals("kelp connect -n $NAMESPACE -- "+get+"site", "from the host")
}

func connectedProgramsReachEverything(s terminal) {
	s.eventually("kelp connect -- "+get+"http://web.default", "web ")
	s.prints("kelp connect -- "+get+"-6 web.default.svc.cluster.local", "web fd")
	s.prints("kelp connect -- "+get+s.podIP("client")+":8080", "client ")
	s.run("kubectl expose pod web --name front --type LoadBalancer --port 9090 --target-port 8080")
	s.eventually("kelp connect -- "+get+"$(kubectl get service front -o jsonpath={.status.loadBalancer.ingress[0].ip}):9090", "web ")
	s.eventually("PGPASSWORD=secret kelp connect --namespace shop -- psql -h db -U postgres -Atc 'select 6 * 7'", "42")
	s.fails("kelp connect --namespace shop -- "+get+"web", "resolve")
	outside := newHost(s.t)
	serveHTTP(s.t, outside, ":80", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, r.RemoteAddr) }))
	s.prints("kelp connect -- "+get+"-4 "+outside.DNSName(), s.Host.IPv4.String())

	// The host's resolver stands before DNS, and its file is replaced, as on a laptop that joins a VPN.
	root := asRoot(s.t, s.Host)
	root.run(`cp /etc/nsswitch.conf /run/; sed -i 's/^hosts:.*/hosts: files [NOTFOUND=return] dns/' /etc/nsswitch.conf`)
	defer root.run("cp /run/nsswitch.conf /etc/")
	late := s.start(`exec kelp connect -- sh -c 'echo started; until grep -q vpn.test /etc/resolv.conf && ` + get + `web; do sleep 0.1; done'`)
	late.await("started")
	root.run("(cat /etc/resolv.conf; echo search vpn.test) >/etc/new; mv /etc/new /etc/resolv.conf")
	late.await("web ")
}

func connectedProgramsAreTheUsers(s terminal) {
	const describe = `sh -c 'id -u; id -g; pwd; umask; ulimit -n; echo "$TASTE"; cat <&7; grep -E "^(CapEff|SigBlk)" /proc/self/status; ls /proc/$$/fd; read children </proc/$$/task/$$/children; echo "[$children]"' 7<<<seven`
	s.equals("cd /tmp; export TASTE=salt; kelp connect -- "+describe, s.run("cd /tmp; export TASTE=salt; "+describe))
	s.equals(`echo text | kelp connect -- tee made; stat -c %U made`, "text\nann")
	s.equals(`kelp connect -- printf '[%s]' -w '' '--help'`, "[-w][][--help]")
	s.prints(`kelp connect ls --version`, "GNU coreutils")
	for script, want := range map[string]int{"sh -c 'exit 7'": 7, "no-such-program": 127, "./kelp.yaml": 126} {
		if r := s.try("kelp connect -- " + script); r.code != want {
			s.t.Errorf("%v\nwant exit %d", r, want)
		}
	}
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGKILL} {
		program := s.start("exec kelp connect -- sh -c 'echo started; exec sleep 600'")
		program.await("started")
		check(s.t, program.Process.Signal(signal))
		if program.wait(); program.ProcessState.Sys().(syscall.WaitStatus).Signal() != signal {
			s.t.Errorf("after %v: %v", signal, program.ProcessState)
		}
	}
	shell, press := s.with("SHELL=/bin/bash").startOnTerminal("exec kelp connect")
	shell.await("$ ")
	press("echo in $KELP_CONNECTED at $(stty size); " + get + "web; exit 4\r")
	shell.await("in kelp/default at 40 120")
	shell.await("\nweb ")
	if code := shell.wait(); code != 4 {
		s.t.Errorf("exit %d, want 4: %s", code, shell.output())
	}

	// The program ends with most of what it sent still in its socket.
	sink := s.start(`kubectl exec client -c shell -- sh -c "nc -l -p 9000 -e sh -c 'sleep 2; wc -c >/tmp/count'; cat /tmp/count"`)
	s.eventually("kelp connect -- bash -c 'head -c 1000000 /dev/zero >/dev/tcp/" + s.podIP("client") + "/9000'")
	sink.await("1000000")
	s.awaitNothingConnected()
}

func connectedLocalhost(s terminal) {
	s.equals("kelp connect -- kubectl get pod web -o name; kelp connect -- kelp kubectl get pod web -o name", "pod/web\npod/web")
	s.fails("kelp connect -- "+get+"localhost:7100", "connect")
	waiting := s.start("exec kelp connect -- sh -c 'echo started; until " + get + "localhost:7100; do sleep 0.1; done'")
	waiting.await("started")
	serveHTTP(s.t, s.Host, "127.0.0.1:7100", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "the host's") }))
	waiting.await("the host's")

	s.fails("kelp connect --publish 7100 -- true", "--publish", "7100 is in use")
	s.start("exec kelp connect --publish 8080 -- ./server").await("listening")
	s.prints(get+"localhost:8080", " 127.0.0.1")
	s.fails(get+"localhost:7008", "connect")
	newUser(s.t, s.Host, "eve", ordinary).fails(get + "localhost:8080")
}

// ownAddress prints a connected program's address.
const ownAddress = `ip -4 -j address show eth0 | jq -r '.[0].addr_info[0].local'`

func connectedProgramsAreShielded(s terminal) {
	s.run("kubectl create service clusterip served --tcp 80:8080")
	s.write("run", ownAddress+" >address; exec ./server")
	s.start("exec kelp connect --serve served -- sh run").await("listening")
	address := s.run("cat address")
	s.prints("kelp shell -- timeout 20 wget -qO- "+address+":8080", s.Host.Name)
	// The program listens at 7008 too, as it finds itself.
	s.fails("kelp shell -- timeout 2 nc " + address + " 7008")
	s.equals("echo who | kelp shell -- timeout 2 nc -u "+address+" 7008 2>/dev/null || true", "")
	if seen := s.run("kelp shell -- ps"); strings.Contains(seen, "./server") || strings.Contains(seen, "internal-connect") {
		s.t.Errorf("the node sees the program:\n%s", seen)
	}
	// The kernel gives the node's root rights only over what the node's user namespace, or one below it, owns.
	owners := s.run(`lsns -n -o NS,ONS,PNS,TYPE -p "$(pgrep -xf ./server)" -t user; lsns -n -o ONS -t net -p "$(pgrep -xf ./server)"; stat -Lc %i /proc/self/ns/user`)
	if f := strings.Fields(owners); len(f) != 6 || f[2] != f[5] || f[4] != f[0] {
		s.t.Errorf("want the program's network in its own user namespace, and that right below the host's:\n%s", owners)
	}
}

func connectedProgramsFollowPolicies(s terminal) {
	const blocked = "curl -fsS --connect-timeout 2 "
	s.apply(`{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: buyers}, spec: {podSelector: {},
		ingress: [{from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: shop}}, podSelector: {matchLabels: {role: buyer}}}]}]}}`)
	// One of the pods is on the other host.
	for _, pod := range []string{"client", "web"} {
		url := s.podIP(pod) + ":8080"
		s.eventually("! kelp connect -l role=buyer -- " + blocked + url)
		s.prints("kelp connect -n shop -l role=buyer -- "+get+url, pod+" ")
		s.fails("kelp connect -n shop -- " + blocked + url)
	}
	s.run("kubectl delete networkpolicy buyers")
	// The very first packet meets a policy that was made a moment before.
	s.apply(`{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: closed, namespace: shop}, spec: {podSelector: {}, policyTypes: [Egress]}}`)
	s.fails("kelp connect -n shop -- " + blocked + s.podIP("client") + ":8080")
	s.prints("kelp connect -- "+get+s.podIP("client")+":8080", "client ")
	s.run("kubectl -n shop delete networkpolicy closed")
}

func connectedProgramsServe(s terminal) {
	const describe = `kubectl get service web -o yaml --show-managed-fields; kubectl get endpointslices -l kubernetes.io/service-name=web -o json | jq '[.items[] | {endpoints, ports}]'`
	before := s.run(describe)
	clusterIP := s.run("kubectl get service web -o jsonpath={.spec.clusterIP}")
	callFrom := func(pod string) string {
		return "kubectl exec " + pod + " -c shell -- timeout 5 wget -qO- " + clusterIP
	}
	serve := func() job {
		program := s.start("exec kelp connect --serve web -- ./server")
		program.await("8080/TCP")
		program.await("listening")
		s.eventually(callFrom("client"), s.Host.Name+" "+s.podIP("client"))
		return program
	}
	awaitAsBefore := func() {
		s.awaitNothingConnected()
		s.eventually(callFrom("client"), "web ")
		s.equals(describe, before)
	}

	// The host's port 8080 is taken, and the program has its own.
	serveHTTP(s.t, s.Host, "127.0.0.1:8080", http.NotFoundHandler())
	// This client would keep its one connection to the pod for ever.
	lasting := s.start(`kubectl exec client -c shell -- sh -c 'while printf "GET / HTTP/1.1\r\nHost: web\r\n\r\n"; do sleep 0.2; done | nc web 80; echo cut'`)
	lasting.await("\nweb ")
	program := serve()
	lasting.await("cut")
	s.eventually(callFrom("web"), s.Host.Name+" ")
	s.fails("kelp connect --serve web -- true", "another program serves web")
	// The Service's pods change, and get none of its traffic.
	s.run("kubectl label pod client run=web --overwrite")
	s.eventually("kubectl get endpointslices -l kubernetes.io/service-name=web", s.podIP("client"))
	s.equals(`kubectl exec client -c shell -- sh -c 'for i in $(seq 20); do wget -qO- web; done' | cut -d' ' -f1 | sort -u`, s.Host.Name)
	s.run("kubectl label pod client run=client --overwrite")
	s.awaitNoWritesToSlices()
	check(s.t, program.Process.Signal(syscall.SIGTERM))
	awaitAsBefore()

	// The node process restarts under the program, and then both the program and its helper are killed.
	serve()
	s.run("kill -9 " + fmt.Sprint(s.component("node").PID))
	s.eventually("kelp connect -- "+get+"web", s.Host.Name+" ")
	s.run(`kill -9 $(pgrep -u "$(id -u)" -x kelp-connect) $(pgrep -xf ./server)`)
	awaitAsBefore()

	s.start("exec kelp connect --serve web -- busybox httpd -f -p 127.0.0.1:8080").await("listen on 0.0.0.0")
}

func connectedProgramsServeInPlaceOfEndpoints(s terminal) {
	const ready = `kubectl get endpointslices -l kubernetes.io/service-name=db -o json | jq -c '[.items[].endpoints[] | select(.conditions.ready != false) | .addresses[]] | sort'`
	s.apply(`{apiVersion: v1, kind: Service, metadata: {name: db}, spec: {ports: [{port: 5432}]}}
---
{apiVersion: v1, kind: Endpoints, metadata: {name: db}, subsets: [{addresses: [{ip: 198.51.100.1}], ports: [{port: 5432}]}]}
---
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: by-hand, labels: {kubernetes.io/service-name: db}}, addressType: IPv4, endpoints: [{addresses: [198.51.100.2]}]}`)
	s.eventually(ready, `["198.51.100.1","198.51.100.2"]`)
	program := s.start("exec kelp connect --serve db -- sleep 600")
	program.await("Serving db")
	s.run(`kubectl patch endpointslice by-hand --type json -p '[{"op": "add", "path": "/endpoints/-", "value": {"addresses": ["198.51.100.3"]}}]'`)
	s.awaitNoWritesToSlices()
	s.equals(ready+" | grep -c 198.51 || true", "0")
	check(s.t, program.Process.Kill())
	s.eventually(ready, `["198.51.100.1","198.51.100.2","198.51.100.3"]`)
}

// awaitNoWritesToSlices fails if kelp and a controller undo each other's work for ever.
func (s terminal) awaitNoWritesToSlices() {
	s.t.Helper()
	const writes = `kubectl get --raw /metrics | awk '/^apiserver_request_total.*endpointslices.*verb="(PUT|POST)"/ { n += $2 } END { print n }'`
	s.eventually(`first=$(` + writes + `); sleep 2; [ "$first" -gt 0 ] && [ "$(` + writes + `)" = "$first" ]`)
}

func connectedProgramsServeWebhooks(s terminal) {
	cert, err := testca.Issue("hook.default.svc")
	check(s.t, err)
	s.write("tls.crt", cert.Cert)
	s.write("tls.key", cert.Key)
	s.run("kubectl create secret tls hook --cert tls.crt --key tls.key")
	s.startPodSpec("hook", `
containers: [{name: server, image: "registry.test/server:1", ports: [{name: https, containerPort: 8443}], volumeMounts: [{name: tls, mountPath: /tls}]}]
volumes: [{name: tls, secret: {secretName: hook}}]`)
	s.run("kubectl expose pod hook --port 443 --target-port https")
	s.apply(`{apiVersion: admissionregistration.k8s.io/v1, kind: MutatingWebhookConfiguration, metadata: {name: hook}, webhooks: [{
		name: admit.example.com, admissionReviewVersions: [v1], sideEffects: None, timeoutSeconds: 30, objectSelector: {matchLabels: {run: trial}},
		rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}],
		clientConfig: {service: {namespace: default, name: hook, path: /admit}, caBundle: ` + base64.StdEncoding.EncodeToString([]byte(cert.CA)) + `}}]}`)
	const admit = "kubectl run trial --image any --dry-run=server -o yaml"
	s.eventually(admit, "admitted-by: hook")
	program := s.start("TLS_DIR=. exec kelp connect --serve hook -- ./server")
	program.await("8443/TCP")
	program.await("listening")
	s.eventually(admit, "admitted-by: "+s.Host.Name)
	check(s.t, program.Process.Signal(syscall.SIGKILL))
	s.eventually(admit, "admitted-by: hook")
}

func proxyReachesTheCluster(s terminal) {
	proxy := s.start("exec kelp proxy --port 1081")
	proxy.await("127.0.0.1:1081")
	other := newUser(s.t, s.Host, "mel", ordinary)
	for _, way := range []string{"--proxy localhost:1081", "--proxy [::1]:1081 --proxytunnel", "--socks5-hostname localhost:1081"} {
		s.eventually(get+way+" http://web.default", "web ")
		s.prints(get+way+" http://"+s.podIP("client")+":8080", "client ")
		s.equals(get+way+" -k https://kubernetes.default/livez", "ok")
		s.fails(get + way + " http://no-such-service")
		other.fails(get + way + " http://web.default")
	}
	s.prints("curl -sS localhost:1081", "This is kelp proxy")
	s.fails("kelp proxy --port 1081", "in use", "--port")
	check(s.t, proxy.SignalGroup(syscall.SIGINT))
	if code := proxy.wait(); code != 0 {
		s.t.Errorf("exit %d: %s", code, proxy.output())
	}
	s.awaitNothingConnected()
}
