//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"
)

// dataDir is the data folder of a user's node, from their home.
func dataDir(name string) string {
	return fmt.Sprintf("%s/clusters/%s/nodes/%[2]s/data", stateDir, name)
}

// refusesDamage runs a script on a file of a stopped node, wants kelp up to name
// that file and the remedy, and puts the file back.
func (s terminal) refusesDamage(script, file, remedy string) {
	s.t.Helper()
	s.run(`if [ "$2" = rm ]; then mv "$1" aside; else cp -a "$1" aside; $2 "$1"; fi`, file, script)
	if r := s.fails(upCommand, s.Path(file), remedy); strings.Contains(r.stderr, "timed out") {
		s.t.Fatal(r)
	}
	s.run(`rm -rf "$1"; mv aside "$1"`, file)
}

func TestEtcd(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{config: "etcd: {quotaMiB: 32}"})
	s.run("kubectl create configmap kept; kubectl create namespace bulk; head -c 900000 /dev/zero | tr '\\0' x >filling")
	const kept = "kubectl get configmap kept -o jsonpath={.metadata.uid}"
	uid := s.run(kept)

	s.step("it fills up, and recovers", func(s terminal) {
		s.startPod("goes", "registry.test/server:1")
		s.fails(`object=$(kubectl create configmap c --from-file filling --dry-run=client -o json | jq '.metadata = {generateName: "c"}')
		for i in $(seq 30); do
			printf '%s\n' "$object" "$object" | kubectl -n bulk create --validate=false -f -
			kelp status >>statuses || true
		done`, "etcd is full", "delete objects")
		s.prints("cat statuses", "etcd is nearly full")
		s.prints("kelp status || true", "degraded", "etcd is full")
		s.prints("kelp doctor 2>&1 || true", "etcd is full")
		s.run("kelp down; sed -i 's/quotaMiB: 32/quotaMiB: 16/' kelp.yaml")
		if said := s.run(upCommand + " --config kelp.yaml 2>&1 || true"); !strings.Contains(said, "etcd is full") || strings.Contains(said, "gave up") || strings.Contains(said, "timed out") {
			s.t.Errorf("want up to say that etcd is full, and to wait for nothing:\n%s", said)
		}
		// Each of these deletions begins with an update.
		s.run(fmt.Sprintf("kubectl delete --timeout %v pod/goes namespace/bulk", patience))
		s.eventually("kubectl create configmap again --from-file filling")
		s.eventually("kelp status >status && ! grep 'etcd is' status")
		s.eventually("kelp logs control-plane | grep Defragmented")
		s.run("kelp down")
	})

	data := dataDir("kelp")
	member := data + "/lib/etcd/member"
	s.step("another Kubernetes is refused", func(s terminal) {
		const record, sums = stateDir + "/clusters/kelp/cluster.json", "find " + stateDir + "/clusters -printf '%p %s %T@\\n' 2>/dev/null | sort || true"
		s.equals("jq -r .kubernetes "+record, s.run("kelp version -o json | jq -r .kubernetes"))
		s.run("cp " + record + " record")
		for stored, want := range map[string]string{"v1.99.0": "upgrade kelp", "v1.30.0": "a kelp that has v1.31"} {
			s.run(`jq --arg v "$1" '.kubernetes = $v' record >"$2"`, stored, record)
			before := s.run(sums)
			s.fails(upCommand, stored, want)
			s.equals(sums, before)
		}
		s.run("cp record " + record)
	})

	s.step("damage is named", func(s terminal) {
		const log = "/wal/0000000000000000-0000000000000000.wal"
		s.refusesDamage("rm", data, "snapshot")
		s.refusesDamage("rm", member, "snapshot")
		s.refusesDamage("truncate -s 100000", member+log, "snapshot")
		s.refusesDamage("truncate -s 0", member+"/snap/db", "snapshot")
		s.refusesDamage("rm", data+"/lib/kelp/pki/front-proxy-ca.key", "snapshot")
	})

	s.step("the database outlives its log", func(s terminal) {
		s.run("rm -r " + member + "/wal")
		s.fails(upCommand, s.Path(member+"/wal"), "snapshot")
		s.run("cd " + data + "/lib; mv etcd/member/snap/db kelp/restore.db; rm -r etcd/member")
		s.run(upCommand)
		s.equals(kept, uid)
		s.run("rm -r " + member)
		s.prints("kelp status || true", s.Path(member), "save a snapshot now")
		s.run("kelp snapshot save rescued.kelp")
	})
}
