//go:build e2e

package e2e

import (
	"crypto/rand"
	"strings"
	"testing"
)

func TestBundleHoldsNoSecrets(t *testing.T) {
	t.Parallel()
	inSecret, inConfig, inProxy := "s"+rand.Text(), "c"+rand.Text(), "p"+rand.Text()
	s := newUser(t, newHost(t), "ann", ordinary)
	s.reportOnFailure()
	// unpack leaves a new bundle's files in ~/report.
	const unpack = `file=$(kelp logs --bundle); [ "$(stat -c %a "$file")" = 600 ]
		rm -rf report; mkdir report; tar -xzf "$file" -C report --strip-components 1; rm "$file"; `
	s.equals(unpack+"ls report", "doctor.txt\nversion.txt")
	if r := s.fails("kelp logs --bundle node", "--bundle"); r.code != 2 {
		t.Errorf("%v\nwant exit 2", r)
	}

	clusterSpec{
		config:  "    mirrored.test: {mirrors: ['https://ann:" + inConfig + "@mirror.test']}\n  hostCredentials: true",
		flags:   "--nodes 2",
		prepare: terminal.dockerLogin,
	}.up(s.with("HTTP_PROXY=http://ann:" + inProxy + "@proxy.test"))
	// A probe's output goes into an event.
	s.run(`kubectl create secret generic db --from-literal "word=$1"`, inSecret)
	s.createPod("leaky", `containers:
- name: main
  image: registry.test/toolbox:1
  envFrom: [{secretRef: {name: db}}]
  readinessProbe: {exec: {command: [sh, -c, 'echo "cannot use $word"; false']}, periodSeconds: 1}`)
	s.awaitEvent("leaky", inSecret)

	// A file of its own, the rotated one, keeps these clear of the component's lines.
	plant := func(secrets ...string) {
		s.run(`kelp shell -- sh -c 'cat >/var/log/kelp/node.log.1' <<<"planted here: $1"`, strings.Join(secrets, "\n"))
		s.prints("kelp logs node", secrets...)
	}
	absent := func(secrets ...string) {
		t.Helper()
		s.prints(unpack+"cat report/nodes/kelp/node.log", "planted here")
		if r := s.try(`grep -rnF "$1" report`, strings.Join(secrets, "\n")); r.code != 1 {
			t.Errorf("the bundle holds a secret:\n%v", r)
		}
	}
	key := s.run("kelp shell -- cat /var/lib/kelp/pki/ca.key")
	keyLine, token := strings.Split(key, "\n")[1], s.run("kubectl create token default")
	known := []string{inSecret, inConfig, inProxy, reg.Password, token, s.run("kelp shell -- cat /var/lib/kelp/pki/encryption.key")}
	joinToken, meshKey := s.run("kelp token create"), s.run("cat "+stateDir+"/clusters/kelp-2/nodes/kelp-2/member.key")
	known = append(known, joinToken, meshKey)
	plant(append(known, key)...)
	absent(append(known, keyLine)...)
	s.prints("cat report/events.txt", "cannot use [redacted]")
	s.prints("cat report/{version,doctor,pods,nodes}.txt", "v1.37.", "leaky", "Capacity")
	s.prints("cd report/nodes/kelp; cat routes.txt nftables.txt; jq . status.json config.json", "default via", "kube-proxy", "running", "mirror.test")
	s.prints("cat report/nodes/kelp-2/node.log", "kubelet")

	// A stopped cluster cannot be asked for its secrets.
	plant(key, token, joinToken, meshKey, inConfig, "DB_PASSWORD="+inSecret)
	s.run("kelp down")
	absent(keyLine, token, joinToken, meshKey, inConfig, inSecret)
	s.prints("cat report/objects.txt", "not running")
}
