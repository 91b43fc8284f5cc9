//go:build e2e

package e2e

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"kelp/test/testhost"
)

var stockFolders = flag.String("stock", "", "`folders`, as in PATH, with upstream's own commands and flanneld; make test-mixed builds them")

// ordinaryCluster is test/mixed/ordinary.sh on a host, and its administrator on another.
type ordinaryCluster struct {
	owner, admin terminal
}

func newOrdinaryCluster(t *testing.T) ordinaryCluster {
	t.Helper()
	h := newHost(t)
	owner := newUser(t, h, "ops", ordinary)
	programs := []string{"../mixed/ordinary.sh", "../../build/payload/bin/runc"}
	for _, folder := range filepath.SplitList(*stockFolders) {
		found, err := filepath.Glob(folder + "/*")
		check(t, err)
		programs = append(programs, found...)
	}
	for _, program := range programs {
		check(t, owner.Install(program, filepath.Base(program)))
	}
	cluster := owner.start(`exec ordinary.sh "$@"`, fmt.Sprintf("%s/%d", h.IPv4, testhost.Prefix4.Bits()), testhost.Router4.String(), reg.Plain+"/toolbox:1")
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(cluster.output(), owner.try("tail -n 8 logs/* | cut -c -400").stdout)
		}
	})
	cluster.await("waiting for eth0")
	terminal{h.Root(), t}.run(`ip link set eth0 netns "$1"`, owner.run("cat pid"))
	cluster.await("the cluster is up")

	admin := newUser(t, newHost(t), "admin", ordinary)
	admin.write(".kube/config", owner.run("cat admin.kubeconfig"))
	for _, name := range []string{"role.yaml", "keep-off.yaml"} {
		check(t, admin.CopyFile("../../examples/mixed/"+name, name))
	}
	admin.run(`kubectl -n kube-system create secret generic bootstrap-token-abcdef --type bootstrap.kubernetes.io/token \
		--from-literal token-id=abcdef --from-literal token-secret=secretoftoken123 --from-literal usage-bootstrap-authentication=true`)
	return ordinaryCluster{owner, admin}
}

// joiner is a user on a new host, with the files bootstrap and kelp.yaml.
func (c ordinaryCluster) joiner(t *testing.T, opts testhost.UserOptions) terminal {
	t.Helper()
	s := newUser(t, newHost(t), "ann", opts)
	s = s.with("KELP_CLUSTER=" + s.Host.Name)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(s.try(`exec 2>&1; set +e; kelp status; for part in agent containerd node; do kelp logs $part --tail 12 | cut -c -400; done`).stdout)
		}
	})
	s.write("ca.crt", c.owner.run("cat ca.crt"))
	s.write("kelp.yaml", fmt.Sprintf("apiVersion: kelp/v1\nimages: {registries: {%q: {plainHTTP: true}}}\n", reg.Plain))
	s.run(`export KUBECONFIG=bootstrap
		kubectl config set-cluster ordinary --server "https://$1:6443" --certificate-authority ca.crt
		kubectl config set-credentials joiner --token abcdef.secretoftoken123
		kubectl config set-context ordinary --cluster ordinary --user joiner`, c.owner.Host.IPv4.String())
	return s
}

// serve starts a server pod where the selector says, with a NodePort Service of its name.
func (c ordinaryCluster) serve(s terminal, name, selector string) (ip string) {
	s.t.Helper()
	admin := c.admin.in(s.t)
	admin.startPodSpec(name, fmt.Sprintf(`nodeSelector: {%s}
containers: [{name: server, image: %s/server:1, readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}}]`, selector, reg.Plain))
	admin.run(`kubectl expose pod "$1" --type NodePort --port 8080`, name)
	return admin.run(`kubectl get pod "$1" -o 'jsonpath={.status.podIP}'`, name)
}

func fetchFrom(pod, server string) string {
	return fmt.Sprintf("kubectl exec %s -- timeout 3 wget -qO- http://%s:8080/", pod, server)
}

func TestMixedCluster(t *testing.T) {
	if *stockFolders == "" {
		t.Skip("make test-mixed runs this")
	}
	c := newOrdinaryCluster(t)
	ann := c.joiner(t, ordinary)
	admin, node := c.admin, ann.Host.Name
	join := fmt.Sprintf("kelp join --timeout %v --bootstrap-kubeconfig bootstrap --config kelp.yaml", patience)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(admin.try("kubectl get nodes,pods -A -o wide; kubectl get events | tail -n 20").stdout)
		}
	})

	ann.step("refusals name their remedy and leave nothing", func(s terminal) {
		s.fails("sed s/secretoftoken123/notthesecret4567/ bootstrap >wrong; kelp join --bootstrap-kubeconfig wrong", "does not accept the credentials in", "wrong")
		s.fails(join+" --name ordinary", "already has a node called ordinary")
		refusal := s.fails(join, "may not watch nodes, endpointslices, servicecidrs").stderr
		admin.in(s.t).run(refusal[strings.Index(refusal, "kubectl create"):])
		s.eventually("! "+join+" 2>&1", "network.podCIDR")
		s.equals("kelp list -o json | jq length", "0")
	})

	ann.step("join with the fewest rights", func(s terminal) {
		s.run(`cp kelp.yaml least.yaml; printf 'meshPort: 4789\nnetwork: {podCIDR: 10.200.0.0/18}\n' >>least.yaml`)
		output := s.run(join+` --config least.yaml --publish-address "$1" 2>&1`, s.Host.IPv4.String())
		if !strings.Contains(output, "does not enforce NetworkPolicy") || strings.Contains(output, "gave up") {
			s.t.Fatalf("want a working node that says what it lacks:\n%s", output)
		}
		s.prints("kelp status", "does not enforce NetworkPolicy")
		s.fails("kelp kubectl get nodes", "worker")
		// Some files belong to subordinate IDs, so only a match shows that the search works.
		s.run("grep -rqs 'BEGIN CERTIFICATE' $1; ! grep -rqs secretoftoken123 $1", stateDir+"/clusters")
		admin.in(s.t).equals(`kubectl get nodes -l kelp/rootless=true -o 'jsonpath={.items[*].status.addresses[*].address} {.items[*].status.nodeInfo.runningInUserNamespace}'`,
			fmt.Sprintf("%s %s true", s.Host.IPv4, node))
	})

	rootful, rootless := c.serve(admin, "rootful", "kubernetes.io/hostname: ordinary"), c.serve(admin, "rootless", `kelp/rootless: "true"`)
	admin.step("the label steers pods, and exec and logs work", func(s terminal) {
		s.equals("kubectl get pod rootless -o 'jsonpath={.spec.nodeName}'", node)
		s.equals("kubectl logs rootless", "listening")
		s.equals("echo typed | kubectl exec -i rootless -- cat", "typed")
		s.prints("kubectl exec rootless -- cat /proc/self/uid_map", "65536")
	})

	admin.step("pods reach each other both ways, with their own addresses", func(s terminal) {
		for _, way := range [][4]string{{"rootful", rootful, "rootless", rootless}, {"rootless", rootless, "rootful", rootful}} {
			from, fromIP, to, toIP := way[0], way[1], way[2], way[3]
			s.eventually(fetchFrom(from, toIP), to+" "+fromIP)
			s.eventually(fetchFrom(from, to+".default.svc.cluster.local"), to+" "+fromIP)
			s.eventually("kubectl exec " + from + " -- ping -c 1 -W 3 -s 4000 " + toIP)
			s.run(`kubectl exec "$1" -- sh -ec 'head -c 20000000 /dev/urandom >/tmp/sent; nc "$0" 7007 </tmp/sent | cmp - /tmp/sent' "$2"`, from, toIP)
		}
		s.prints("kubectl exec rootless -- sh -c 'server get https://$KUBERNETES_SERVICE_HOST/version'", "200")
	})

	admin.step("node ports lead across", func(s terminal) {
		for _, way := range []struct {
			client terminal
			host   *testhost.Host
			pod    string
		}{{s, ann.Host, "rootful"}, {s, c.owner.Host, "rootless"}, {ann.in(s.t), ann.Host, "rootless"}} {
			port := s.run("kubectl get service " + way.pod + " -o 'jsonpath={.spec.ports[0].nodePort}'")
			way.client.eventually(fmt.Sprintf("curl -sSm 3 http://%s:%s/", way.host.IPv4, port), way.pod+" ")
		}
	})

	admin.step("the cluster's network daemons stay off", func(s terminal) {
		s.apply(fmt.Sprintf(`{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: proxy}, spec: {selector: {matchLabels: {k8s-app: kube-proxy}},
template: {metadata: {labels: {k8s-app: kube-proxy}}, spec: {hostNetwork: true, tolerations: [{operator: Exists}], containers: [{name: idle, image: "%s/toolbox:1"}]}}}}`, reg.Plain))
		s.awaitEvent(s.eventually("kubectl get pods -l k8s-app=kube-proxy --field-selector spec.nodeName="+node+" -o 'jsonpath={.items[0].metadata.name}'"),
			"keep the DaemonSet off nodes with the label kelp/rootless")
		s.run("kubectl patch daemonset proxy --patch-file keep-off.yaml")
		s.eventually(`kubectl get pods -l k8s-app=kube-proxy -o 'jsonpath=<{.items[*].spec.nodeName}>'`, "<ordinary>")
	})

	bob := c.joiner(t, testhost.UserOptions{SubIDs: testhost.NoSubIDs})
	bob.step("with the role, a user with one ID needs no settings and has NetworkPolicy", func(s terminal) {
		admin := admin.in(s.t)
		admin.run(`kubectl apply -f role.yaml; kubectl create clusterrolebinding bob --clusterrole kelp:rootless-node --user "system:node:$1"`, s.Host.Name)
		if output := s.run(join + " 2>&1"); strings.Contains(output, "NetworkPolicy") || strings.Contains(output, "gave up") {
			s.t.Fatalf("want a node that lacks nothing:\n%s", output)
		}
		guarded := c.serve(s, "guarded", "kubernetes.io/hostname: "+s.Host.Name)
		admin.eventually(fetchFrom("rootless", guarded), "guarded "+rootless)
		admin.apply(`{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: guard},
spec: {podSelector: {matchLabels: {run: guarded}}, ingress: [{from: [{podSelector: {matchLabels: {run: rootful}}}]}]}}`)
		admin.eventually(connectFrom("kubectl exec rootless --", guarded), "timed out")
		admin.eventually(fetchFrom("rootful", guarded), "guarded "+rootful)

		const routes = "kelp shell -- ip route show dev vxlan0 | wc -l | sed 's/.*/<&>/'"
		ann.in(s.t).prints(routes, "<2>")
		admin.run("kubectl delete node " + s.Host.Name)
		ann.in(s.t).eventually(routes, "<1>")
		s.eventually("kelp status", "its Node was deleted")
		if slices.ContainsFunc(s.processes(), func(p testhost.Process) bool { return p.Args[0] == "server" }) {
			s.t.Fatal("the deleted node's pod still runs")
		}
		admin.fails("kubectl get node "+s.Host.Name, "NotFound")
		s.prints("kelp delete --yes 2>&1", "kubectl delete node "+s.Host.Name)
		s.awaitNoProcess()
	})

	comesBack := func(s terminal) {
		s.t.Helper()
		admin.in(s.t).eventually(fetchFrom("rootful", "rootless.default.svc.cluster.local"), "rootless "+rootful)
	}
	ann.step("the node comes back with no token", func(s terminal) {
		s.run("kelp down; mv bootstrap later; " + upCommand)
		comesBack(s)
		for _, name := range []string{"agent", "node"} {
			before := s.component(name)
			check(s.t, s.Host.Signal(before.PID, syscall.SIGKILL))
			s.eventually(fmt.Sprintf(`kelp status -o json | jq -e '.components[] | select(.name == "%s") | .restarts > %d'`, name, before.Restarts))
			comesBack(s)
		}
	})

	ann.step("the kubelet renews its certificate", func(s terminal) {
		owner := c.owner.in(s.t)
		owner.run("echo 2m >certificate-life")
		for _, p := range owner.processes() {
			if p.Args[0] == "kube-controller-manager" {
				if err := owner.Host.Signal(p.PID, syscall.SIGKILL); err != os.ErrProcessDone {
					check(s.t, err)
				}
			}
		}
		s.run("kelp down; mv later bootstrap; " + join + " --config least.yaml")
		const current = "kelp shell -- readlink /var/lib/kubelet/pki/kubelet-client-current.pem"
		s.eventually(fmt.Sprintf(`test "$(%s)" != %s`, current, s.run(current)))
		admin.in(s.t).prints("kubectl get csr --no-headers | grep system:node:"+node, "Approved,Issued")
		comesBack(s)
	})
}
