//go:build e2e

package e2e

import (
	"flag"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"testing"

	"kelp/test/testhost"
)

// The fixture is a cluster's folder as the first release left it, less its
// images, pods' folders and logs. It must never be made anew.
func TestStateFormat1Opens(t *testing.T) {
	t.Parallel()
	s := newCluster(t, clusterSpec{prepare: func(s terminal) {
		check(s.t, s.CopyFile("testdata/state-format1.tar.zst", "state.tar.zst"))
		// Only whose it is changes.
		s.run(`mkdir -p $1/clusters; cd $1/clusters; tar -xpf ~/state.tar.zst
			record=$(jq --argjson uid $(id -u) --argjson gid $(id -g) --argjson first $(grep ^$USER: /etc/subuid | cut -d: -f2) \
				'.node.ids |= (.uids[0].start = $uid | .gids[0].start = $gid | .[][1].start = $first)' kelp/cluster.json)
			echo "$record" >kelp/cluster.json`, stateDir)
	}})
	s.equals("kubectl get node/kelp secret/door pvc/notes deployment/reader service/reader -o jsonpath={.items[*].metadata.uid}",
		"0853c569-4e00-4642-8715-d24755df80c5 95662835-2f3a-4f24-a466-6bc7053d8699 6c5939b0-6759-47a6-9224-cd78d3321c86 "+
			"6b8a7645-7bc9-4791-be6d-06599339acb7 ca7e8b60-5190-47f0-a6e2-5140c2131860")
	s.eventually("kubectl exec deployment/reader -- cat /notes/note /door/word", "remembered\nsesame")
	s.run("kubectl create service loadbalancer new --tcp 80")
	s.eventually("kubectl get service new -o jsonpath={..ingress..ip}", ".255.254")
	s.equals("jq .format "+stateDir+"/clusters/kelp/cluster.json", "1")
}

var released = flag.String("released", "", "the `file` of an earlier kelp, for the tests of make test-upgrade")

func needRelease(t *testing.T) {
	if *released == "" {
		t.Skip("make test-upgrade runs it")
	}
	t.Parallel()
}

// onRelease is spec for a user who has the released kelp.
func onRelease(spec clusterSpec) clusterSpec {
	spec.prepare = func(s terminal) { check(s.t, s.Install(*released, "kelp")) }
	return spec
}

// upgrade follows the manual.
func (s terminal) upgrade() {
	s.t.Helper()
	check(s.t, s.Install(kelpBinary, "kelp"))
	s.run("kelp down")
	s.awaitNoProcess()
	s.run(upCommand)
}

// part is step, but the test goes on after a failure.
func (s terminal) part(name string, f func(s terminal)) {
	s.t.Run(name, func(t *testing.T) { f(s.in(t)) })
}

// isolations are the ways to run a pod, as YAML for its spec.
var isolations = map[string]string{
	"plain": "", "users": "hostUsers: false", "gvisor": "runtimeClassName: gvisor", "both": "hostUsers: false\n  runtimeClassName: gvisor",
}

// storingPod has a PVC, a Secret and the loaded image. It is its own Service, and serves the PVC.
const storingPod = `---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: %[1]s}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}
---
{apiVersion: v1, kind: Service, metadata: {name: %[1]s}, spec: {selector: {run: %[1]s}, ports: [{port: 80}]}}
---
apiVersion: v1
kind: Pod
metadata: {name: %[1]s, labels: {run: %[1]s}}
spec:
  nodeSelector: {kubernetes.io/hostname: %[2]s}
  securityContext: {fsGroup: 33, fsGroupChangePolicy: OnRootMismatch}
  terminationGracePeriodSeconds: 1
  %[3]s
  containers:
  - name: c
    image: localhost/toolbox:1
    command: [sh, -c, 'echo serving; exec httpd -f -h /data']
    volumeMounts: [{name: data, mountPath: /data}, {name: door, mountPath: /door}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: %[1]s}}, {name: door, secret: {secretName: door}}]
`

// storedData is what readData has printed in each of some storingPods.
type storedData map[string]string

const readData = `kubectl exec %s -- sh -ec 'cd /data; touch probe; rm probe; cat /door/word; echo; stat -c "%%n %%u:%%g %%a" *; sha256sum *'`

// store starts a storingPod called NODE-WAY for each way, and fills its PVC.
func (d storedData) store(s terminal, node string, ways ...string) {
	s.t.Helper()
	for _, way := range ways {
		s.apply(fmt.Sprintf(storingPod, node+"-"+way, node, isolations[way]))
	}
	for _, way := range ways {
		pod := node + "-" + way
		s.await("--for=condition=Ready pod/" + pod)
		// A small block now keeps its IDs from 1920 up for high ones.
		s.run(`kubectl exec "$1" -- sh -ec 'cd /data; head -c 3000000 /dev/urandom >bulk; for owner in 0:0 5:6 999:33 2010:2040 65534:65534; do echo $owner >$owner; chown $owner $owner; done; chmod 660 *'`, pod)
		d[pod] = s.run(fmt.Sprintf(readData, pod))
	}
}

// check wants each pod to find the same files with the same owners.
func (d storedData) check(s terminal) {
	for _, pod := range slices.Sorted(maps.Keys(d)) {
		s.part(pod, func(s terminal) {
			s.eventually(fmt.Sprintf(readData, pod), d[pod])
			s.eventually("kubectl logs "+pod, "serving")
		})
	}
}

// checkTraffic has one pod fetch every pod's large file, by the name of its Service.
func (d storedData) checkTraffic(s terminal, from string) {
	s.t.Helper()
	for pod, files := range d {
		s.eventually(fmt.Sprintf(`kubectl exec %s -- sh -c 'timeout 20 wget -qO- http://%s/bulk | sha256sum'`, from, pod), bulkSum.FindStringSubmatch(files)[1])
	}
}

var bulkSum = regexp.MustCompile(`(\w{64})  bulk`)

// hostPaths are in each of the folders that the release keeps.
const (
	hostPaths     = "/data /mnt/app /srv/app /var/lib/app"
	readHostPaths = "for dir in " + hostPaths + "; do kelp shell -- cat $dir/file; done | xargs"
)

func TestUpgradeOfARunningCluster(t *testing.T) {
	needRelease(t)
	s := newCluster(t, onRelease(clusterSpec{config: "userNamespaces: {idsPerPod: 2048}\n", flags: "--advertise-address 127.0.0.1 --mount ~/bin:/mnt/bin:ro"}))
	want := s.startUserPods()
	stored := storedData{}
	stored.store(s, "kelp", "plain", "users", "gvisor", "both")
	s.startNetPods("low", "high")
	s.netService("low", "low", 80, "type: LoadBalancer")
	s.netService("high", "high", 8080, "type: LoadBalancer")
	s.eventually("kubectl get service high -o jsonpath={..ingress..ip}", "127.0.0.1")
	s.run(`kelp shell -- sh -ec 'for dir in ` + hostPaths + `; do mkdir -p $dir; echo kept >$dir/file; done'; kelp snapshot save --volumes old.kelp`)

	check(t, s.Install(kelpBinary, "kelp"))
	s.part("the new command acts on the old node", func(s terminal) {
		s.prints("kelp status", "running", "an older kelp runs the cluster")
		s.prints(upCommand+" --publish-address 0.0.0.0 2>&1", "need a restart and are not in force: network.publishAddress")
		s.prints("kelp image list; kelp shell -- echo reached", "toolbox", "reached")
		s.fails("kelp login create bob", "older kelp")
		s.equals("kelp login list -o json | jq length", "0")
		s.run("kelp image load toolbox.tar; kelp logs node --tail 1; kelp token list")
		s.fails("kelp snapshot save between.kelp", "save it with that one")
	})
	s.upgrade()
	s.part("its state opens", func(s terminal) {
		for i, witness := range witnesses {
			s.eventually(witness, want[i])
		}
		stored.check(s)
		awaitAnswer(s.t, s, netLoopback, 8080, "high", anyClient)
		awaitAnswer(s.t, s, netLoopback, int(s.urlOf("low", 80).Port()), "low", anyClient)
		s.eventually(`kubectl exec low -- sh -c "nc $(kubectl get service high -o jsonpath={..ingress..ip}) 8080"`, "high 10.")
		s.equals(readHostPaths, "kept kept kept kept")
		s.equals("kelp shell -- ls /mnt/bin; kelp status -o json | jq .healthy", "kelp\ntrue")
	})
	s.part("an image whose blobs the release has kept in the node", func(s terminal) {
		s.run(`printf 'FROM localhost/toolbox:1\nRUN touch /new\n' | kelp build -t newer -f - $(mktemp -d); kelp image save -o saved.tar localhost/toolbox:1`)
		s.wantOutput("kelp", "newer", "ls /new", "/new")
	})
	s.part("its snapshot restores", func(s terminal) {
		s.run("kelp delete --yes; kelp snapshot restore old.kelp --config kelp.yaml; kelp image load toolbox.tar")
		s.eventually("kubectl exec loaded -- sh -c 'stat -c %u:%g /notes/note; cat /notes/note'", "5:6\nremembered")
		s.equals(readHostPaths, "kept kept kept kept")
		stored.check(s)
	})
}

func TestUpgradeInSingleIDMode(t *testing.T) {
	needRelease(t)
	s := newCluster(t, onRelease(clusterSpec{user: testhost.UserOptions{SubIDs: testhost.NoSubIDs}}))
	s.loadToolboxAndSecret()
	stored := storedData{}
	stored.store(s, "kelp", "plain")
	s.run("kelp snapshot save --volumes old.kelp")
	// A host often gets its new kelp while the cluster is down, and not always after a clean stop.
	s.killEverything()
	s.upgrade()
	stored.check(s)
	stored.checkTraffic(s, "kelp-plain")

	s.run("kelp snapshot save new.kelp; kelp delete --yes; kelp snapshot restore old.kelp; kelp image load toolbox.tar")
	stored.check(s)
	s.run("kelp delete --yes; kelp snapshot restore new.kelp")
	stored.check(s)
}

func (s terminal) loadToolboxAndSecret() {
	s.t.Helper()
	s.fetchToolbox()
	s.run("kelp image load toolbox.tar; kubectl create secret generic door --from-literal word=sesame")
}
