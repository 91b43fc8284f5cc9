//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"
)

// apiUser is a container that reads its token and the authority once, as many programs do.
const apiUser = `terminationGracePeriodSeconds: 1
volumes:
- {name: bin, hostPath: {path: /kelp/payload/bin}}
- {name: lasting, secret: {secretName: lasting}}
containers:
- name: main
  image: registry.test/toolbox:1
  command: [sh, -c, 'cd /var/run/secrets/kubernetes.io/serviceaccount; cp token ca.crt /tmp; cp /lasting/token /tmp/lasting; trap "exit 0" TERM; touch /tmp/read; sleep 86400 & wait']
  readinessProbe: {exec: {command: [test, -e, /tmp/read]}, periodSeconds: 1}
  volumeMounts: [{name: bin, mountPath: /kelp}, {name: lasting, mountPath: /lasting}]`

// whoAmI asks the API from a pod of apiUser, with the token in that file.
func whoAmI(pod, token string) string {
	return fmt.Sprintf(`kubectl exec %s -- sh -c '/kelp/kelp-kube kubectl --server https://kubernetes.default --certificate-authority /tmp/ca.crt --token $(cat %s) auth whoami'`, pod, token)
}

// prepareRotation gives the cluster Secrets, and on each node pods that use the API.
func (s terminal) prepareRotation(nodes ...string) {
	s.t.Helper()
	s.apply(`{apiVersion: v1, kind: Secret, metadata: {name: door}, immutable: true, stringData: {word: sesame}}
---
{apiVersion: v1, kind: Secret, type: kubernetes.io/service-account-token, metadata: {name: lasting, annotations: {kubernetes.io/service-account.name: default}}}`)
	s.eventually("kubectl get secret lasting -o jsonpath={.data.token} | base64 -d | tee old-lasting-token | grep -q .")
	for _, node := range nodes {
		s.createPod("server-"+node, "nodeName: "+node+"\n"+apiUser)
	}
	s.createPod("batch", "restartPolicy: Never\nnodeName: "+nodes[len(nodes)-1]+"\n"+apiUser)
	s.await("--for=condition=Ready pods --all")
	s.run("kelp kubeconfig >old-kubeconfig; kubectl create token default >old-token")
}

// checkRotated checks the cluster of prepareRotation.
func (s terminal) checkRotated(nodes ...string) {
	s.t.Helper()
	s.equals("kubectl get secret door -o jsonpath={.data.word} | base64 -d", "sesame")
	s.run("kubectl get secrets -A; kelp kubectl get nodes")
	s.fails("kubectl --kubeconfig old-kubeconfig --server "+s.status().APIServer+" get --raw /api", "You must be logged in")
	for _, token := range []string{"old-token", "old-lasting-token"} {
		s.fails(fmt.Sprintf("kubectl --kubeconfig /dev/null --insecure-skip-tls-verify --server %s --token $(cat %s) get --raw /api", s.status().APIServer, token), "You must be logged in")
	}
	for _, node := range nodes {
		for _, token := range []string{"/tmp/token", "/tmp/lasting"} {
			s.eventually(whoAmI("server-"+node, token), "system:serviceaccount:default:default")
		}
	}
	const authority = "kubectl config view --raw --minify -o jsonpath={..certificate-authority-data} | base64 -d"
	s.equals(authority+" | grep -c BEGIN", "1")
	s.eventually("diff <(" + authority + `) <(kubectl get configmap kube-root-ca.crt -o jsonpath='{.data.ca\.crt}')`)
	const trust = "kubectl -n kube-system get configmap extension-apiserver-authentication -o jsonpath="
	s.run("diff <(" + authority + ") <(" + trust + "{.data.client-ca-file})")
	s.run("diff <(kelp shell -- cat /var/lib/kelp/pki/front-proxy-ca.crt) <(" + trust + "{.data.requestheader-client-ca-file})")
	s.equals("kelp token list -o json | jq length", "0")
	s.equals("kelp status | grep -c rotation || true", "0")
}

const keySums = "kelp shell -- sh -c 'cd /var/lib/kelp/pki; sha256sum *.key'"

func TestRotate(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{flags: "--nodes 2"})
	s.prepareRotation("kelp-2")
	id, keys := s.run("kelp status -o json | jq -er .id"), s.run(keySums)
	s.run("kelp token create")
	visitor := s.giveLogin(newUser(t, s.Host, "bob", ordinary), "visitor", "--role view --all-namespaces")
	visitor.eventually("kubectl get services", "kubernetes")
	s.fails("kelp rotate", "kelp, kelp-2", "All logins", "--yes")
	s.run("cp " + dataDir("kelp") + "/lib/etcd/member/snap/db old.db")

	s.prints("kelp rotate --yes 2>&1", "default/batch", "join tokens (1) are revoked", "has new keys")
	s.checkRotated("kelp-2")
	visitor.fails("kubectl get services")
	s.equals("kelp login list -o json | jq length", "0")
	s.equals("kelp status -o json | jq -r .id", id)
	for line := range strings.Lines(s.run(keySums)) {
		if strings.Contains(keys, strings.TrimSpace(line)) {
			t.Errorf("this key is as it was: %s", line)
		}
	}
	// It has the authority from before, and reads its token again.
	s.prints(whoAmI("batch", "/var/run/secrets/kubernetes.io/serviceaccount/token"), "system:serviceaccount:default:default")
	s.equals("kubectl get pod batch -o jsonpath={..restartCount}", "0")
	s.checkNoOldSecrets("old.db", dataDir("kelp")+"/lib/etcd/member/snap/db")
	s.equals("jq .format "+stateDir+"/clusters/kelp*/cluster.json | sort | xargs", "2 3")
}

// checkNoOldSecrets fails if the file of etcd still has any of the encrypted values in its earlier copy.
func (s terminal) checkNoOldSecrets(earlier, present string) {
	s.t.Helper()
	const prefix, nonceSize = "k8s:enc:secretbox:v1:1:", 24
	old, now := strings.Split(s.run(`cat "$1"`, earlier), prefix)[1:], s.run(`cat "$1"`, present)
	if len(old) == 0 || !strings.Contains(now, prefix) {
		s.t.Fatal("a database has no Secret")
	}
	for _, value := range old {
		if strings.Contains(now, prefix+value[:nonceSize]) {
			s.t.Fatalf("%s still has a value that the old key has encrypted", present)
		}
	}
}
