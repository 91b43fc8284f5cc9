//go:build e2e

package e2e

import (
	"cmp"
	"flag"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	damageCases = flag.Int("damage", 4, "how many of TestDamagedFiles's cases to try; 0 is all")
	damageSeed  = flag.Uint64("damage-seed", 1, "picks those cases, and one file of each kind")
)

// damages are what a crash, a full disk or a cleaner does to a file.
var damages = map[string]func(path string, size int64) error{
	"empty":   func(path string, _ int64) error { return os.Truncate(path, 0) },
	"short":   func(path string, size int64) error { return os.Truncate(path, size/2) },
	"missing": func(path string, _ int64) error { return os.Remove(path) },
}

// userPods use a loaded image, a pulled one, a claim, a Secret and a block of IDs.
const userPods = `apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: notes}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
---
apiVersion: v1
kind: Pod
metadata: {name: loaded}
spec:
  hostUsers: false
  containers:
  - {name: c, image: "localhost/toolbox:1", volumeMounts: [{name: notes, mountPath: /notes}]}
  volumes: [{name: notes, persistentVolumeClaim: {claimName: notes}}]
---
apiVersion: v1
kind: Pod
metadata: {name: pulled}
spec:
  containers:
  - {name: c, image: "registry.test/server:1", volumeMounts: [{name: door, mountPath: /door}]}
  volumes: [{name: door, secret: {secretName: door}}]
`

// witnesses print what must be the same after any repair.
var witnesses = []string{
	"kubectl --kubeconfig first.kubeconfig get node/kelp secret/door pvc/notes pod/loaded pod/pulled configmap/last -o jsonpath={..metadata.uid}",
	"kelp kubectl get secret door -o jsonpath={.data.word}",
	"kelp shell -- sh -c 'cd /var/lib/kelp/pki; sha256sum *ca.key service-account.key encryption.key'",
	"kubectl exec loaded -- sh -ec 'stat -c %u:%g /notes/note; cat /notes/note; sha256sum /bin/busybox /etc/passwd /etc/group; test -s /etc/hosts; nslookup -type=a kubernetes.default.svc.cluster.local.'",
	"kubectl exec pulled -- sh -ec 'cat /door/word; sha256sum /bin/busybox /bin/server /etc/passwd /etc/group; wget -qO /dev/null 127.0.0.1:8080'",
}

// startUserPods runs those pods, and returns what the witnesses print.
func (s terminal) startUserPods() []string {
	s.t.Helper()
	s.fetchToolbox()
	s.run("kelp image load toolbox.tar; kubectl create secret generic door --from-literal word=sesame; kelp kubeconfig >first.kubeconfig")
	s.apply(userPods)
	s.await("--for=condition=Ready pod/loaded pod/pulled")
	s.run("kubectl exec loaded -- sh -c 'echo remembered >/notes/note; chown 5:6 /notes/note'; kubectl create configmap last")
	var want []string
	for _, witness := range witnesses {
		want = append(want, s.eventually(witness))
	}
	return want
}

// TestDamagedFiles walks the state folder of a stopped cluster, and damages one
// file at a time. kelp up must then bring back the same cluster, or name the
// file and a remedy. `make test-damage` tries every kind of file in every way.
func TestDamagedFiles(t *testing.T) {
	t.Parallel()
	s := newFirstHost(t, clusterSpec{config: "userNamespaces: {idsPerPod: 2048}\n"})
	want := s.startUserPods()
	s.run("kelp down; cp " + nodeDir + "/member.key first.key")
	state := s.Path(stateDir)
	admin(s).run(`cp -a "$1/clusters" whole`, state)

	cases := damageCasesIn(t, state)
	var healed, refused int
	for _, c := range cases {
		t.Run(c.kind+" "+c.how, func(t *testing.T) {
			s, path := s.in(t), filepath.Join(state, c.file)
			t.Cleanup(func() {
				s.killEverything()
				admin(s).run(`rm -r "$1/clusters"; cp -a whole "$1/clusters"`, state)
			})
			s.reportOnFailure()
			check(t, damages[c.how](path, c.size))
			r := s.try(upCommand)
			if output := r.stdout + r.stderr; crashed.MatchString(output) {
				fatalf(t, "%s: %v", c.file, r)
			}
			if r.code != 0 {
				// The name of a numbered file that is gone may be known to nobody.
				named := strings.Contains(r.stderr, path) || c.how == "missing" && strings.Contains(r.stderr, filepath.Dir(path))
				if !named || !remedy.MatchString(r.stderr) {
					fatalf(t, "%v\nwant it to name %s and a remedy", r, path)
				}
				s.awaitNoProcess()
				t.Logf("refused: %s", r.stderr[strings.LastIndex(r.stderr, "kelp: "):])
				refused++
				return
			}
			if strings.Contains(r.stderr, "localhost/toolbox:1") {
				t.Logf("a loaded image was lost, and up said so:\n%s", r.stderr)
				s.run("kelp image load toolbox.tar")
			}
			if !strings.Contains(r.stderr, "member.key was missing") {
				s.run("cmp first.key " + nodeDir + "/member.key")
			}
			for i, witness := range witnesses {
				s.eventually(witness, want[i])
			}
			s.equals("kelp status -o json | jq -c '[.state, ([.components[].restarts] | add)]'", `["running",0]`)
			healed++
		})
	}
	t.Logf("of %d cases, %d were healed and %d refused", len(cases), healed, refused)
}

var (
	crashed = regexp.MustCompile(`panic|goroutine \d|timed out`)
	remedy  = regexp.MustCompile(`(from a|another) backup|kelp (--name kelp )?(delete|snapshot restore|join)`)
	// serial matches what differs between files of one kind.
	serial = regexp.MustCompile(`[0-9a-f]{8}[0-9a-f-]*|\.\.[0-9_.]+|[^/]+(\.pem|\.log)$|kube-api-access-\w+|\b\d+\b`)
	// usersOwn files are the pods' data, of which kelp knows nothing.
	usersOwn = regexp.MustCompile(`/data/lib/kelp/volumes/[^/]+/`)
)

type damageCase struct {
	kind, file, how string
	size            int64
}

// damageCasesIn gives each way of damage to one file of each kind.
func damageCasesIn(t *testing.T, state string) []damageCase {
	kinds := map[string][]damageCase{}
	check(t, fs.WalkDir(os.DirFS(state), ".", func(file string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() || usersOwn.MatchString(file) {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		kind := serial.ReplaceAllString(strings.TrimPrefix(file, "clusters/kelp/nodes/kelp/"), "N$1")
		if strings.HasPrefix(file, "payloads/") && strings.Count(file, "/") > 2 {
			kind = filepath.Dir(kind)
		} else if strings.Contains(file, "/blobs/") {
			// Manifests and configs are small, and layers are large.
			kind += fmt.Sprint("-digits", len(fmt.Sprint(info.Size())))
		}
		kinds[kind] = append(kinds[kind], damageCase{kind: strings.ReplaceAll(kind, "/", ":"), file: file, size: info.Size()})
		return nil
	}))
	if len(kinds) < 30 {
		t.Fatalf("the walk found only these kinds of file: %q", slices.Sorted(maps.Keys(kinds)))
	}
	random := rand.New(rand.NewPCG(*damageSeed, 0))
	var cases []damageCase
	for _, kind := range slices.Sorted(maps.Keys(kinds)) {
		for _, how := range slices.Sorted(maps.Keys(damages)) {
			if c := kinds[kind][random.IntN(len(kinds[kind]))]; c.size > 0 || how == "missing" {
				c.how = how
				cases = append(cases, c)
			}
		}
	}
	random.Shuffle(len(cases), func(i, j int) { cases[i], cases[j] = cases[j], cases[i] })
	return cases[:min(cmp.Or(*damageCases, len(cases)), len(cases))]
}
