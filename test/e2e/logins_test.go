//go:build e2e

package e2e

import (
	"fmt"
	"regexp"
	"strings"
	"testing"
)

// giveLogin makes a login, and returns the colleague's terminal with its kubeconfig.
func (s terminal) giveLogin(to terminal, name, flags string) terminal {
	s.t.Helper()
	s.run(`umask 022; kelp login create "$1" `+flags+` >"$1.kubeconfig"`, name)
	s.equals("stat -c %a "+name+".kubeconfig", "600")
	file := to.Path(name + ".kubeconfig")
	check(s.t, to.WriteFile(name+".kubeconfig", s.run("cat "+name+".kubeconfig"), 0o600))
	return to.in(s.t).with("KUBECONFIG=" + file)
}

const (
	// askAPI prints the HTTP status of a request, or 000 if the port is closed. More of curl's arguments may follow.
	askAPI = `ask() { curl -sk --max-time 20 -o /dev/null -w '%{http_code}' "$API$1" "${@:2}" || true; }; ask `
	// loginEnded succeeds if the API server refuses the login itself.
	loginEnded = "out=$(! kubectl get --raw /version 2>&1); [[ $out = *'expired or was revoked'* ]]"
)

var forwardedPort = regexp.MustCompile(`:(\d+) ->`)

func TestLogins(t *testing.T) {
	t.Parallel()
	// With this address the cluster takes join tokens, from its owner alone.
	ann := newCluster(t, clusterSpec{flags: "--advertise-address 127.0.0.1"})
	account := newUser(t, ann.Host, "bob", ordinary).with("API=" + ann.status().APIServer)
	account.equals(askAPI+"/version", "000")
	for flags, want := range map[string]string{
		"system:node:kelp": "is not a name", "bob --group system:masters": "--group", "bob --ttl 0s": "--ttl", "bob -n team": "need a --role",
		"bob --role edit": "--namespace", "bob --role edit -n a/b": "--namespace", "bob --role editor -A": "no ClusterRole",
		"bob >/dev/full": "no space",
	} {
		ann.fails("kelp login create "+flags, want)
	}
	ann.equals("kelp login list -o json | jq -c .", "[]")

	bob := ann.giveLogin(account, "bob", "--role edit --namespace team --group ops")
	user := ann.run("kelp login list -o json | jq -r '.[0].user'")
	ann.step("RBAC governs a login", func(ann terminal) {
		bob := bob.in(ann.t)
		ann.prints("kelp login list", user, "edit", "team")
		ann.fails("kelp login create bob", "already")
		bob.equals("kubectl auth whoami -o json | jq -r '.status.userInfo | .username, .groups[]' | xargs", user+" kelp:logins kelp:logins:ops system:authenticated")
		bob.eventually("kubectl get serviceaccount default")
		bob.startPod("web", "registry.test/server:1")
		bob.eventually("kubectl logs web", "listening")
		bob.run(`mkdir -p chart/templates; printf 'apiVersion: v2\nname: chart\nversion: 1.0.0\n' >chart/Chart.yaml
			kubectl create configmap charted --dry-run=client -o yaml >chart/templates/map.yaml; helm install chart ./chart; kubectl get configmap charted`)
		bob.fails("kubectl get secrets -n kube-system", "Forbidden")
		bob.fails("kubectl get nodes --as admin --as-group system:masters", "cannot impersonate")
		bob.fails("kubectl run root --image registry.test/toolbox:1 --privileged", "violates PodSecurity")
	})
	ann.step("other users get nothing else", func(ann terminal) {
		ann.write("admin.pem", ann.run("kelp shell -- cat /var/lib/kelp/pki/admin.pem"))
		account.write("admin.pem", ann.run("cat admin.pem"))
		join := ann.run(`kelp token create | cut -d. -f2 | tr _- /+ | jq -Rr '@base64d | fromjson | .bearer'`)
		for _, credential := range []string{"", "--cert admin.pem", "--oauth2-bearer " + join, "--oauth2-bearer " + ann.run("kubectl create token default -n team")} {
			ann.with("API="+ann.status().APIServer).equals(askAPI+"/version "+credential, "200")
			account.in(ann.t).equals(askAPI+"/version "+credential, "401")
		}
	})
	ann.run("kubectl create rolebinding more --clusterrole view --user " + user + "; kelp snapshot save --volumes=false --images=false before.kelp")

	ann.step("a revocation ends open sessions", func(ann terminal) {
		bob, nobody := bob.in(ann.t), ann.giveLogin(account, "nobody", "")
		nobody.fails("kubectl get pods", "Forbidden")
		sessions := map[string]job{}
		for script, want := range map[string]string{
			"kubectl exec web -- sh -c 'echo inside; sleep 3600'":                                         "inside",
			"KUBECTL_REMOTE_COMMAND_WEBSOCKETS=false kubectl exec web -- sh -c 'echo inside; sleep 3600'": "inside",
			"kubectl logs -f web":                                "listening",
			"kubectl get pods --watch":                           "web",
			"kubectl port-forward --address 127.0.0.1 web :8080": "-> 8080",
		} {
			sessions[script] = bob.start(script + " || true; echo session ended")
			if port := forwardedPort.FindStringSubmatch(sessions[script].await(want)); port != nil {
				bob.prints("curl -s 127.0.0.1:"+port[1], "web ")
			}
		}
		for script, session := range sessions {
			if output := session.output(); strings.Contains(output, "session ended") {
				fatalf(ann.t, "%s ended early: %s", script, output)
			}
		}
		ann.run("kelp login revoke bob")
		bob.run(loginEnded)
		for _, session := range sessions {
			session.await("session ended")
		}
		ann.fails("kelp login revoke bob", "there is no login")
		ann.eventually("[ -z \"$(kubectl get rolebindings -n team -o name)\" ]")
		ann.giveLogin(account, "bob", "").fails("kubectl get pods", "Forbidden")
		ann.run("kelp login revoke bob; kelp login revoke nobody")
		account.in(ann.t).eventually(askAPI+"/version", "000")
	})
	ann.step("a login expires", func(ann terminal) {
		ann.giveLogin(account, "brief", "--ttl 2s")
		ann.eventually("! kubectl get clusterrole kelp:login:brief")
		account.in(ann.t).equals(askAPI+"/version", "000")
	})
	ann.step("a login outlasts a restart, but is in no snapshot", func(ann terminal) {
		viewer := ann.giveLogin(account, "viewer", "--role view --all-namespaces")
		ann.run("kelp down --now; " + upCommand)
		viewer.eventually("kubectl get pods -A", "web")
		viewer.fails("kubectl delete pod web -n team", "Forbidden")

		ann.run(fmt.Sprintf("kelp delete --yes; kelp snapshot restore before.kelp --timeout %v", patience))
		ann.equals("kelp login list -o json | jq -c .", "[]")
		account.in(ann.t).with("API="+ann.status().APIServer).equals(askAPI+"/version", "000")
	})
}

// checkLoginEverywhere makes a login at one control-plane node, uses it at another from a third host, and revokes it at the first.
func checkLoginEverywhere(first, second, colleague terminal) {
	visitor := first.giveLogin(colleague, "visitor", "--role view --all-namespaces")
	visitor.eventually("kubectl get services", "kubernetes")
	visitor.run("kubectl config set-cluster $(kubectl config current-context) --server https://" + second.run("kelp status -o json | jq -r .member.api"))
	visitor.eventually("kubectl get services", "kubernetes")
	watch := visitor.start("kubectl get services --watch || true; echo session ended")
	watch.await("kubernetes")
	first.run("kelp login revoke visitor")
	visitor.run(loginEnded)
	watch.await("session ended")
}
