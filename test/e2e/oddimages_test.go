//go:build e2e

package e2e

import (
	"fmt"
	"testing"

	"kelp/test/images"
)

// addOddLayers makes odd.tar from toolbox.tar, with a layer that GNU tar writes and one
// that removes a folder of it.
const addOddLayers = `mkdir -p image one/locked one/gone/inner two; tar -C image -xf toolbox.tar
	echo far >one/far; echo marked >one/marked; echo secret >one/locked/shadow
	truncate -s 1M one/sparse; echo end >>one/sparse; touch two/.wh.gone
	add() { tar -C one --append -f one.tar --owner 0 --group 0 "$@"; }
	add --owner 700000000 --group 400000000 far
	add --sparse sparse
	add --no-recursion --mode 0555 locked
	add --mode 0000 locked/shadow
	add gone
	tar -C one --format pax --pax-option SCHILY.xattr.security.ima:=x --owner 0 --group 0 -cf ima.tar marked
	tar -C two -cf two.tar .wh.gone
	cd image
	for layer in one ima two; do
		cp ../$layer.tar .; config=$(jq -r '.[0].Config' manifest.json)
		jq --arg id sha256:$(sha256sum <$layer.tar | cut -c-64) 'del(.history) | .rootfs.diff_ids += [$id]' $config >$layer.json
		jq --arg l $layer '.[0].Layers += [$l + ".tar"] | .[0].Config = $l + ".json" | .[0].RepoTags = ["odd.test/odd:1"]' manifest.json >next; mv -f next manifest.json
	done
	tar -cf ../odd.tar *`

// runsOddImage returns what the load has said.
func (s terminal) runsOddImage() string {
	s.t.Helper()
	s.fetchToolbox()
	s.run(addOddLayers)
	said := s.run("kelp image load odd.tar 2>&1")
	s.startPod("odd", "odd.test/odd:1")
	s.equals("kubectl exec odd -- sh -c 'cat /far /marked /locked/shadow; tail -c 4 /sparse; test ! -e /gone && rm -r /locked && echo removed'",
		"far\nmarked\nsecret\nend\nremoved")
	return said
}

func TestOddLayersRunInBothIDModesAndOnATmpfs(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		spec  clusterSpec
		owner string
		notes []string
	}{
		"subordinate IDs": {clusterSpec{}, "65534:65534", []string{"belong to nobody", `"far"`, "security.ima"}},
		"a single ID":     {clusterSpec{user: singleID.spec.user}, "0:0", []string{"security.ima"}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newUser(t, newHost(t), "ann", c.spec.user).with("KELP_HOME=/run/state/kelp")
			s.reportOnFailure()
			admin(s).run("mkdir /run/state; mount -t tmpfs -o mode=777 state /run/state")
			c.spec.up(s)
			if said := s.runsOddImage(); !containsAll(said, c.notes) {
				t.Errorf("want %q from the load, which said:\n%s", c.notes, said)
			}
			s.equals("kubectl exec odd -- stat -c %u:%g /far", c.owner)
			// A pull unpacks the layers anew, once the loaded image is gone.
			s.run(`kubectl delete pod odd; kelp image rm odd.test/odd:1
				skopeo --insecure-policy copy --dest-tls-verify=false docker-archive:odd.tar docker://$1/odd:1`, reg.Plain)
			s.startPod("pulled", reg.Plain+"/odd:1")
			s.equals("kubectl exec pulled -- cat /far /marked", "far\nmarked")
		})
	}
}

func TestALoadedNameWins(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	// The registry has another image under this name.
	stranger := images.Toolbox
	stranger.Name = "mine:latest"
	check(t, reg.Push(t.Context(), stranger))
	const name = "registry.test/mine:latest"
	s.saveImage(images.OCIArchive, name, "mine.tar")
	s.run("mkdir mine; tar -C mine -xf mine.tar; kelp image load mine")
	digest := s.run("jq -r '.manifests[0].digest' mine/index.json")
	run := func(pod, image, policy string) {
		t.Helper()
		s.startPodSpec(pod, fmt.Sprintf("containers: [{name: c, image: %q, imagePullPolicy: %s}]", image, policy))
		s.equals("kubectl exec "+pod+" -- cat /name", name)
	}
	run("always", name, "Always")
	run("digest", "registry.test/mine@"+digest, "Never")
	run("both", name+"@"+digest, "Never")

	// The same content is then pulled under another name.
	s.run(`skopeo --insecure-policy copy --dest-tls-verify=false oci-archive:mine.tar docker://$1/same:1`, reg.Plain)
	run("pulled", reg.Plain+"/same:1", "Always")
	run("after", name, "Never")

	s.fails("kelp image load absent.tar <(head -c 2000000 mine.tar) <(zstd -q --long=30 <mine.tar) >loaded", "absent.tar", "truncated")
	s.equals("cat loaded", name)
	s.equals("kelp image load --tag localhost/renamed:2 mine", "localhost/renamed:2")
	run("renamed", "localhost/renamed:2", "Never")

	s.run("kelp image rm " + name)
	s.startPod("stranger", name)
	s.fails("kubectl exec stranger -- cat /name", "No such file")
}
