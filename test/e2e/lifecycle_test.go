//go:build e2e

package e2e

import (
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"kelp/test/images"
	"kelp/test/testhost"
)

const database = `apiVersion: v1
kind: Service
metadata: {name: db}
spec: {clusterIP: None, selector: {app: db}, ports: [{port: 5432}]}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  serviceName: db
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      containers:
      - name: postgres
        image: registry.test/postgres:1
        env:
        - {name: POSTGRES_PASSWORD, valueFrom: {secretKeyRef: {name: db, key: password}}}
        - {name: PGPASSWORD, value: $(POSTGRES_PASSWORD)}
        readinessProbe: {tcpSocket: {port: 5432}, periodSeconds: 1, timeoutSeconds: 10}
        volumeMounts: [{name: data, mountPath: /var/lib/postgresql/data}]
  volumeClaimTemplates:
  - metadata: {name: data}
    spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
`

const (
	psql = "kubectl exec db-0 -- psql -h db-0.db -U postgres -Atc "
	rows = psql + `"select string_agg(word, ' ' order by word) from words"`
)

// One cluster lives through all that can happen to it, and loses nothing.
func TestLifecycle(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{
		flags:   "--mount ~/project:/mnt/project",
		prepare: func(s terminal) { s.write("project/work", "the user's own") },
	})
	// At once: up has promised that a pod can run and resolve names.
	s.equals("kubectl get node kelp -o jsonpath='{.status.conditions[?(@.type==\"Ready\")].status}{.spec.taints}'", "True")
	s.run("kubectl run lookup --restart Never --image registry.test/toolbox:1 -- nslookup -type=a kubernetes.default.svc.cluster.local.")

	s.saveImage(images.DockerArchive, "localhost/server:1", "server.tar")
	s.run(`kelp image load server.tar
		kubectl create deployment server --image localhost/server:1
		kubectl expose deployment server --port 80 --target-port 8080
		kubectl create secret generic db --from-literal password=sesame`)
	s.apply(database)
	s.await("--for=jsonpath={.status.phase}=Succeeded pod/lookup")
	s.awaitRollout("statefulset/db")
	s.awaitRollout("deployment/server")
	s.eventually(psql + "'select 1'")
	s.run(psql + `"create table words (word text); insert into words values ('first')"`)

	const objects = "kubectl get nodes,deployments,statefulsets,services,secrets,pvc,pv -o jsonpath={..metadata.uid}"
	before, api := s.run(objects), s.status().APIServer
	allIsBack := func(s terminal, words string) {
		s.t.Helper()
		s.equals(objects, before)
		s.equals("kelp status -o json | jq -r .apiServer", api)
		s.prints("kelp image list", "localhost/server:1", "registry.test/postgres:1")
		s.eventually(rows, words)
		s.eventually("kubectl exec deployment/server -- timeout 5 wget -qO- server", "server-")
	}

	s.step("up again changes nothing", func(s terminal) {
		keeper := s.component("keeper")
		s.run(upCommand)
		r := s.try(upCommand + " --config kelp.yaml --mount ~/project:/mnt/elsewhere")
		if r.code != 0 || !containsAll(r.stderr, []string{"mounts", "kelp down"}) {
			s.t.Errorf("%v\nwant it to name the setting and the restart", r)
		}
		if now := s.component("keeper"); now != keeper {
			s.t.Errorf("the keeper was %+v and is %+v", keeper, now)
		}
		s.run(upCommand + " --config kelp.yaml --mount ~/project:/mnt/project")
	})

	const started = psql + "'select pg_postmaster_start_time()'"
	since := s.run(started)
	for _, name := range []string{"node", "containerd", "control-plane", "agent"} {
		s.step("pods outlive the "+name, func(s terminal) {
			old := s.component(name)
			check(s.t, s.Host.Signal(old.PID, syscall.SIGKILL))
			waitFor(s.t, func() error {
				if now := s.component(name); now.PID == old.PID || now.Restarts <= old.Restarts || s.status().State != "running" {
					return fmt.Errorf("not restarted: %+v", s.status())
				}
				return nil
			})
			if now := s.eventually(started); now != since {
				s.t.Errorf("PostgreSQL had run since %s, and now since %s", since, now)
			}
		})
	}
	s.step("new pods start after the restarts", func(s terminal) {
		s.startPod("later", "registry.test/toolbox:1")
		s.eventually("kubectl exec later -- timeout 5 wget -qO- server", "server-")
		s.run("kubectl delete pod later")
	})

	s.step("down and up", func(s terminal) {
		s.expireCertificate("apiserver.pem")
		s.run("kelp down")
		if left := s.processes(); len(left) > 0 {
			s.t.Fatalf("down left processes: %v", left)
		}
		s.equals("ss -Hltu", "")
		s.equals(`kelp list -o json | jq -r '.[] | .name + " " + .state'`, "kelp stopped")
		s.fails("kelp shell -- true", "kelp up")
		s.prints("kelp logs containerd", "starting containerd")
		s.run("kelp down")

		s.run(upCommand)
		allIsBack(s, "first")
		s.equals("kelp shell -- cat /mnt/project/work", "the user's own")
		s.eventually("kubectl logs db-0", "database system was shut down at")
	})

	s.step("every process is killed", func(s terminal) {
		s.run(psql + `"insert into words values ('second')"`)
		s.killEverything()
		// The keeper's last thread may still hold the lock.
		s.eventually("kelp list -o json | jq -r '.[].state'", "stopped")
		s.run(upCommand)
		allIsBack(s, "first second")
	})

	s.step("a newer state folder is refused", func(s terminal) {
		s.killEverything()
		s = s.with("RECORD=" + stateDir + "/clusters/kelp/cluster.json")
		s.run("cp $RECORD record; jq '.format += 1000' record | tee newer >$RECORD")
		s.fails(upCommand, "newer")
		s.run("cmp newer $RECORD; cp record $RECORD")
	})

	s.step("a mount of the home hides kelp's own state", func(s terminal) {
		s.run(upCommand + " --mount ~/project:/mnt/project --mount ~:/mnt/home")
		s.equals("kelp shell -- cat /mnt/home/project/work", "the user's own")
		s.fails("kelp shell -- cat /mnt/home/"+stateDir+"/clusters/kelp/cluster.json", "can't open")
	})

	s.step("delete", func(s terminal) {
		s.run(`kelp shell -- sh -c 'ln -s "$0/project" /var/lib/link; mkdir /var/lib/bound; mount --bind /mnt/project /var/lib/bound' "$HOME"
			ln -s ~/project "$1/link"
			kubectl config set-context other --cluster other`, stateDir+"/clusters/kelp")
		s.fails("kelp delete", "--yes")
		s.equals("kelp list -o json | jq -r '.[].name'", "kelp")

		s.run("kelp delete --yes")
		if left := s.processes(); len(left) > 0 {
			s.t.Errorf("delete left processes: %v", left)
		}
		s.equals("kelp list -o json | jq -c .", "[]")
		s.equals("ls -A "+stateDir+"/clusters; find ~ /tmp -mindepth 1 ! -user $USER", "")
		s.equals("cat project/work", "the user's own")
		s.equals("kubectl config view -o json | jq -c '[.clusters[]?, .users[]?, .contexts[]? | .name]'", `["other"]`)
	})
}

// killEverything is a power cut for the user's processes.
func (s terminal) killEverything() {
	s.t.Helper()
	waitFor(s.t, func() error {
		// bindfs stands for a file server, which is another machine.
		left := slices.DeleteFunc(s.processes(), func(p testhost.Process) bool { return len(p.Args) > 0 && p.Args[0] == "bindfs" })
		for _, p := range left {
			if err := s.Host.Signal(p.PID, syscall.SIGKILL); !errors.Is(err, os.ErrProcessDone) {
				check(s.t, err)
			}
		}
		if len(left) > 0 {
			return fmt.Errorf("still alive: %v", left)
		}
		return nil
	})
}

// expireCertificate makes one of the cluster's certificates as it would be
// after years on a shelf.
func (s terminal) expireCertificate(name string) {
	s.t.Helper()
	const dir = "/var/lib/kelp/pki/"
	read := func(files string) (tls.Certificate, []byte) {
		text := []byte(s.run("kelp shell -- cat " + files))
		pair, err := tls.X509KeyPair(text, text)
		check(s.t, err)
		return pair, text
	}
	ca, _ := read(dir + "ca.crt " + dir + "ca.key")
	pair, text := read(dir + name)
	pair.Leaf.NotBefore, pair.Leaf.NotAfter = time.Now().AddDate(-2, 0, 0), time.Now().AddDate(-1, 0, 0)
	der, err := x509.CreateCertificate(rand.Reader, pair.Leaf, ca.Leaf, pair.PrivateKey.(*ecdsa.PrivateKey).Public(), ca.PrivateKey)
	check(s.t, err)
	_, key := pem.Decode(text)
	expired := string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})) + string(key)
	s.run(`kelp shell -- sh -c 'cat >"$0"' "$1" <<<"$2"`, dir+name, expired)
}

func TestClustersAndUsersSideBySide(t *testing.T) {
	t.Parallel()
	h := newHost(t)
	ann, bob := newUser(t, h, "ann", ordinary), newUser(t, h, "bob", ordinary)
	clusters := map[string]terminal{
		"anns":   ann.with("KELP_CLUSTER=kelp"),
		"second": ann.with("KELP_CLUSTER=second"),
		"bobs":   bob.with("KELP_CLUSTER=kelp"),
	}
	// The host has no name server, no route and no registry: up needs none.
	check(t, h.WriteFile("/etc/resolv.conf", "", 0o644))
	_, err := h.Root().Run(t.Context(), "ip", "link", "set", "eth0", "down")
	check(t, err)

	var ups []job
	for _, s := range clusters {
		s.reportOnFailure()
		s.saveImage(images.OCIArchive, "localhost/server:1", "server.tar")
		ups = append(ups, s.start(upCommand))
	}
	for _, up := range ups {
		if up.wait() != 0 {
			t.Fatal(up.output())
		}
	}
	for pod, s := range clusters {
		s.run("kelp image load server.tar; kelp kubectl run $1 --image localhost/server:1 --port 8080 --expose", pod)
	}
	for pod, s := range clusters {
		s.equals("kubectl --context kelp-$KELP_CLUSTER get pods -o name", "pod/"+pod)
		s.eventually(fmt.Sprintf("kelp kubectl exec %s -- timeout 5 wget -qO- %[1]s:8080", pod), pod+" ")
	}
	ann.equals(`kelp list -o json | jq -r '.[] | .name + " " + .state'`, "kelp running\nsecond running")
	ann.equals("kubectl --context kelp-second get nodes -o name", "node/second")

	ann.run("kelp delete --yes --name second")
	ann.equals("kubectl config get-contexts -o name", "kelp-kelp")
	bob.run("kelp down")
	if left := bob.processes(); len(left) > 0 {
		t.Errorf("down left processes: %v", left)
	}
	if got := ann.run("kelp kubectl exec anns -- wget -qO- anns:8080"); !strings.HasPrefix(got, "anns ") {
		t.Errorf("the remaining cluster answered %q", got)
	}
}
