//go:build e2e

package e2e

import (
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"kelp/test/testhost"
)

func TestNoProcessRunsAsRoot(t *testing.T) {
	// Not parallel: nothing but the cluster may be running on its host.
	s := sharedCluster(t)
	s.startPod("web", "registry.test/nginx:1")
	var all []testhost.Process
	waitFor(t, func() (err error) {
		all, err = s.Host.Processes()
		check(t, err)
		if !slices.ContainsFunc(all, func(p testhost.Process) bool {
			return strings.HasPrefix(p.Args[0], "nginx: worker") && p.UIDs[0] != s.UID
		}) {
			return fmt.Errorf("no nginx worker has a subordinate ID: %v", all)
		}
		return nil
	})
	for _, p := range all {
		for _, uid := range p.UIDs {
			if !s.Owns(uid) {
				t.Errorf("%v has UID %d, which is not the user's", p, uid)
			}
		}
	}
}

func TestPrivilegedPodStaysInTheNode(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.write(".ssh/id_private", "a key")
	s.write("reference/manual", "as written")
	s.start("echo started; exec sleep 4242").await("started")
	s.startPodSpec("admin", `
hostPID: true
hostNetwork: true
hostIPC: true
containers:
- name: admin
  image: registry.test/toolbox:1
  securityContext: {privileged: true}
  volumeMounts: [{name: root, mountPath: /host}]
volumes: [{name: root, hostPath: {path: /}}]`)

	// The pod has the whole node: the same looks and writes work on what is the node's.
	s.equals("kubectl exec admin -- cat /host/mnt/reference/manual", "as written")
	s.run("kubectl exec admin -- touch /host/mnt/share/written; test -e share/written")
	processes := s.run("kubectl exec admin -- ps -o args")
	if !strings.Contains(processes, "kelp-kube") || strings.Contains(processes, "sleep 4242") {
		t.Errorf("want the node's processes and not the host's, got:\n%s", processes)
	}

	for _, root := range []string{"/host", "/proc/1/root"} {
		s.fails("kubectl exec admin -- ls "+root+"$HOME", "No such file")
	}
	// find may fail, since other tests' files come and go.
	found := s.try(`kubectl exec admin -- find /host/ \( -name proc -o -name sys -o -name containerd -o -name kubelet \) -prune \
		-o \( -name id_private -o -name cluster.json -o -name manual \) -print`)
	if !strings.Contains(found.stdout, "/manual") || strings.Contains(found.stdout, "id_private") || strings.Contains(found.stdout, "cluster.json") {
		t.Errorf("%v\nwant only the mounted file", found)
	}

	// In the node's own mount namespace too, and after asking for write access.
	staged := s.run("kelp shell -- sh -c 'dirname $(ls /kelp/mounts/*/manual)'")
	for _, dir := range []string{"/kelp/payload", "/mnt/reference", staged} {
		for _, enter := range []string{"chroot /host", "nsenter -t 1 -m"} {
			s.fails(fmt.Sprintf("kubectl exec admin -- %s sh -c 'mount -o remount,bind,rw %s; touch %[2]s/written'", enter, dir), "Read-only file system")
		}
	}
	s.equals("ls reference", "manual")
}

func TestSeccompIsEnforced(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.startPodSpec("pair", `
containers:
- {name: confined, image: "registry.test/toolbox:1", securityContext: {seccompProfile: {type: RuntimeDefault}}}
- {name: free, image: "registry.test/toolbox:1", securityContext: {seccompProfile: {type: Unconfined}}}`)
	s.run("kubectl exec pair -c free -- unshare -U true")
	s.fails("kubectl exec pair -c confined -- unshare -U true", "Operation not permitted")
}

func TestAPIChecksWhoIsAsking(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.run("kubectl create secret generic unused --from-literal a=b")

	s.step("anonymous", func(s terminal) {
		s.fails("kubectl --kubeconfig /dev/null --insecure-skip-tls-verify --token wrong --server "+s.status().APIServer+" get pods", "logged in")
	})
	s.step("RBAC", func(s terminal) {
		const asAccount = `kubectl --kubeconfig /dev/null --insecure-skip-tls-verify --server "$(kelp status -o json | jq -r .apiServer)" \
			--token "$(kubectl create token default)" -n $NAMESPACE get secrets`
		s.fails(asAccount, "forbidden")
		s.run("kubectl create rolebinding admin --clusterrole admin --serviceaccount $NAMESPACE:default")
		s.eventually(asAccount, "unused")
	})
	s.step("node", func(s terminal) {
		const asNode = "kubectl --as system:node:kelp --as-group system:nodes "
		s.run(asNode + "label node kelp --dry-run=server example.com/own=yes")
		s.fails(asNode+"label node kelp --dry-run=server node-restriction.kubernetes.io/trusted=yes", "not allowed to modify labels")
		s.fails(asNode+"get secret unused", "no relationship found")
	})
	s.step("kubelet", func(s terminal) {
		s.prints("kubectl get --raw /api/v1/nodes/kelp/proxy/pods", "PodList")
		s.equals("kubectl get --raw /api/v1/nodes/kelp/proxy/configz | jq -c '.kubeletconfig | [.authentication.anonymous.enabled, .authorization.mode, .readOnlyPort // 0]'",
			`[false,"Webhook",0]`)
		s.startPod("client", "registry.test/server:1")
		node := s.run("kubectl get pod client -o jsonpath={.status.hostIP}")
		s.equals("kubectl exec client -- server get https://"+node+":10250/pods", "401 Unauthorized")
	})
}

func TestSecretsAreEncryptedAtRest(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	public, secret := rand.Text(), rand.Text()
	s.run("kubectl create secret generic secret --from-literal value=$2; kubectl create configmap public --from-literal value=$1", public, secret)
	// The later ConfigMap shows that the search would have found the Secret.
	s.eventually("kelp shell -- grep -rl "+public+" /var/lib/etcd", "/var/lib/etcd/")
	encoded := base64.StdEncoding.EncodeToString([]byte(secret))
	s.equals(fmt.Sprintf(`kelp shell -- sh -c 'grep -rl -e %s -e %s /var/lib/etcd; echo "grep ended with $?"'`, secret, encoded), "grep ended with 1")
}

func TestAnotherUserReachesNothing(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	other := newUser(t, s.Host, fmt.Sprint("bob", namespaceCount.Add(1)), ordinary)

	// An abstract socket has no file to protect it.
	s.equals(`ss -Hlx | awk '$5 ~ /^@/'`, "")
	for _, port := range []string{"2379", "2380", "6443", "10250"} {
		s.equals("ss -Hlt sport = "+port, "")
	}
	// The API is closed to another user even with the owner's own key.
	other.write("borrowed", s.run("kelp kubeconfig"))
	if r := other.fails("kubectl --kubeconfig borrowed get --raw /version"); !regexp.MustCompile("connection reset|broken pipe|EOF").MatchString(r.stderr) {
		t.Errorf("%v\nwant the connection to be cut", r)
	}
	s.run("kubectl --kubeconfig <(kelp kubeconfig) get --raw /version")

	// The state folder protects itself in a home that others can read.
	s.run("chmod a+rx ~ ~/.local ~/.local/share")
	other.run(`ls "$1"/.local/share`, s.Home)
	other.fails("ls "+s.Path(stateDir+"/clusters/kelp"), "Permission denied")
	other.fails("cat "+s.Path(".kube/config"), "Permission denied")
	for _, c := range s.status().Components {
		other.fails(fmt.Sprintf("ls /proc/%d/root/", c.PID), "Permission denied")
	}
}
