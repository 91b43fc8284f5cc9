//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"kelp/test/images"
	"kelp/test/testhost"
)

// downloads counts how often the registry has sent a blob of a repository.
func downloads(t *testing.T, repository string) int {
	t.Helper()
	log, err := reg.Log()
	check(t, err)
	return strings.Count(log, `"GET /v2/`+repository+"/blobs/")
}

// wantCopies counts the different files in the state folder that have a blob.
func (s terminal) wantCopies(blob, want string) {
	s.t.Helper()
	_, name, _ := strings.Cut(blob, ":")
	admin(s).equals(fmt.Sprintf(`find %s -name %s -printf '%%i\n' | sort -u | wc -l`, s.Path(stateDir), name), want)
}

// topLayer returns the digest of an OCI archive's last layer.
func (s terminal) topLayer(archive string) string {
	s.t.Helper()
	return s.run(`skopeo inspect oci-archive:$1 | jq -r .Layers[-1]`, archive)
}

func TestClustersShareOneImageStore(t *testing.T) {
	t.Parallel()
	public, private := images.Sample("public:1", 1), images.Sample("private:1", 1)
	check(t, reg.Push(t.Context(), public))
	check(t, reg.Push(t.Context(), private))
	s := newCluster(t, clusterSpec{
		user: testhost.UserOptions{SubIDs: testhost.NoSubIDs}, flags: "--nodes 2", config: "  hostCredentials: true\n", prepare: terminal.dockerLogin,
	})
	s = s.with("PUBLIC="+reg.TLS+"/public:1", "PRIVATE="+reg.Private+"/private:1")
	var layer, privateLayer string
	var first int

	s.step("pull and save", func(s terminal) {
		s.equals("kelp image pull $PUBLIC $PRIVATE | wc -l", "2")
		s.prints("kelp image list --node kelp-2", "public:1", "private:1")
		s.fails("kelp image pull "+reg.TLS+"/absent:1", "not found")
		s.run("kelp image save -o public.tar $PUBLIC; kelp image save $PRIVATE >private.tar; skopeo inspect docker-archive:public.tar")
		s.fails("kelp image save -o public.tar absent:1", "no image docker.io/library/absent:1")
		layer, privateLayer = s.topLayer("public.tar"), s.topLayer("private.tar")
		if first = downloads(s.t, "public"); first == 0 || first > len(public.Layers)+1 {
			s.t.Errorf("two nodes downloaded %d blobs of an image with %d layers", first, len(public.Layers))
		}
		s.wantCopies(layer, "1")
	})
	s.step("a new cluster downloads no layer again, and gets none without its login", func(s terminal) {
		s.run("kelp delete --yes; sed -i /hostCredentials/d kelp.yaml; " + upCommand + " --config kelp.yaml")
		s.checkSamples("IfNotPresent", reg.TLS+"/public:1")
		if now := downloads(s.t, "public"); now != first {
			s.t.Errorf("the registry has sent %d blobs more", now-first)
		}
		s.wantCopies(privateLayer, "1")
		s.fails("kelp image pull $PRIVATE", "authorization")
	})
	s.step("a node that loses its copy of a loaded image", func(s terminal) {
		s.saveSample("own", 1)
		s.run("kelp image load own.tar; kelp down; chmod -R u+rwX " + nodeDir + "/data/lib/containerd; rm -r " + nodeDir + "/data/lib/containerd")
		s.neverSays(upCommand+" 2>&1", "lost")
		s.checkSamples("Never", "localhost/own:1")
	})
	s.step("prune", func(s terminal) {
		s.run("kelp image pull $PUBLIC")
		s.startPod("user", reg.TLS+"/toolbox:1")
		s.equals("kelp image prune", reg.TLS+"/public:1")
		for _, blob := range []string{layer, privateLayer} {
			s.wantCopies(blob, "0")
		}
		s.eventually("kelp image prune --all", "localhost/own:1") // The kubelet removes a deleted pod's container later.
		s.run("kubectl exec user -- true; kelp image load own.tar; kelp delete --yes")
		s.wantCopies(s.topLayer("own.tar"), "0")
		s.equals("kelp image prune; find "+stateDir+"/image-store -type f", "")
	})
}

func TestNodesCatchUpOnImagesAndReadTheRegistry(t *testing.T) {
	t.Parallel()
	s := newFirstHost(t, clusterSpec{})
	for _, name := range []string{"early", "gone", "alone", "changed"} {
		s.saveImage(images.OCIArchive, "localhost/"+name+":1", name+".tar")
	}
	s.run("kelp image load early.tar gone.tar; kelp image load --node kelp alone.tar")
	bob := s.addWorker("bob", clusterSpec{config: "labels: {team: blue}\ntaints: [{key: busy, effect: PreferNoSchedule}]\n"})
	node := bob.Host.Name
	s = s.with("BOB=" + node)
	const loaded = "kelp image list --node $BOB | awk '/^localhost\\// { print $1 }' | xargs"

	s.step("a node that joins later", func(s terminal) {
		s.equals(loaded, "localhost/early:1 localhost/gone:1")
		s.equals("kubectl get node $BOB -o jsonpath='{.metadata.labels.team} {.spec.taints[0].key}'", "blue busy")
	})
	s.step("a node that comes back", func(s terminal) {
		bob.in(s.t).run("kelp down")
		s.prints("exec 2>&1; kelp image load -t localhost/early:1 changed.tar & kelp image rm localhost/gone:1; wait $!", "down or out of reach")
		bob.in(s.t).run(upCommand)
		s.equals(loaded, "localhost/early:1")
		s.wantOutput(node, "localhost/early:1", "cat /name", "localhost/changed:1")
	})
	s.step("a worker's own image stays", func(s terminal) {
		bob := bob.in(s.t)
		bob.saveImage(images.OCIArchive, "localhost/bobs:1", "bobs.tar")
		bob.run("kelp image load -t localhost/early:1 bobs.tar; kelp down; " + upCommand)
		s.wantOutput(node, "localhost/early:1", "cat /name", "localhost/bobs:1")
	})
	const push = "skopeo copy --dest-tls-verify=false oci-archive:$1 docker://localhost:5001/team/app:1"
	s.step("the registry", func(s terminal) {
		s.prints(upCommand+" --registry 2>&1", "Applied with no restart", "localhost:5001")
		s.equals("kelp status -o json | jq -r .registry", "localhost:5001")
		s.prints("kubectl get configmap -n kube-public local-registry-hosting -o yaml", "localRegistryHosting.v1", `host: "localhost:5001"`)
		for _, name := range []string{"early", "changed"} {
			s.run(push, name+".tar")
			for _, node := range []string{"kelp", node} {
				s.wantOutput(node, "localhost:5001/team/app:1", "cat /name", "localhost/"+name+":1")
			}
		}
		s.wantCopies(s.topLayer("changed.tar"), "1")
		for _, address := range []string{"127.0.0.1", "[::1]"} {
			ask := fmt.Sprintf("curl -fsS --max-time 20 http://%s:5001/v2/team/app/tags/list", address)
			s.prints(ask, `"1"`)
			newUser(s.t, s.Host, "eve"+fmt.Sprint(len(address)), ordinary).fails(ask)
		}
	})
	s.step("it outlasts a stop, and ends when asked", func(s terminal) {
		s.run("kelp down; " + upCommand + "; kelp image prune --all || true")
		s.wantOutput("kelp", "localhost:5001/team/app:1", "cat /name", "localhost/changed:1")
		s.eventually("kelp image list --node $BOB")
		s.run("kelp image rm localhost:5001/team/app:1")
		s.equals("curl -fsS localhost:5001/v2/_catalog", `{"repositories":[]}`)
		s.run(upCommand + " --registry=false")
		s.fails("curl -sS localhost:5001/v2/", "connect")
		s.fails("kubectl get configmap -n kube-public local-registry-hosting", "NotFound")
	})
}
