//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"kelp/test/images"
	"kelp/test/testhost"
)

// newDiskCluster starts a cluster whose state is on a disk of its own, at ~/disk.
func newDiskCluster(t *testing.T, spec clusterSpec, opts testhost.DiskOptions) (terminal, *testhost.Disk) {
	t.Helper()
	s := newUser(t, newHost(t), "ann", spec.user)
	disk, err := s.AddDisk(t.Context(), "disk", opts)
	check(t, err)
	s = s.with("KELP_HOME="+disk.Path, "VAR="+disk.Path+"/clusters/kelp/nodes/kelp/data")
	s.reportOnFailure()
	spec.up(s)
	return s, disk
}

// neverSays checks that a script succeeds, and that its output has none of unwanted.
func (s terminal) neverSays(script string, unwanted ...string) {
	s.t.Helper()
	for line := range strings.Lines(s.run(script)) {
		if slices.ContainsFunc(unwanted, func(text string) bool { return strings.Contains(line, text) }) {
			fatalf(s.t, "$ %s\n%swant none of %q", script, line, unwanted)
		}
	}
}

// saveSample writes NAME.tar, with the image localhost/NAME:1.
func (s terminal) saveSample(name string, layers int) {
	s.t.Helper()
	archive, err := images.Sample(name+":1", layers).Archive(s.t.Context(), images.OCIArchive, "localhost/"+name+":1")
	check(s.t, err)
	check(s.t, s.CopyFile(archive, name+".tar"))
}

// checkSamples wants a pod to find the files of each image whole.
func (s terminal) checkSamples(policy string, refs ...string) {
	s.t.Helper()
	spec := "restartPolicy: Never\ncontainers:"
	for i, ref := range refs {
		spec += fmt.Sprintf("\n- {name: c%d, image: %q, imagePullPolicy: %s, command: [sh, -c, %q]}", i, ref, policy, images.CheckSample)
	}
	s.createPod("samples", spec)
	phase := s.eventually("kubectl get pod samples -o jsonpath={.status.phase} | grep -E 'Succeeded|Failed'")
	if phase != "Succeeded" {
		fatalf(s.t, "an image is not whole:\n%v", s.try("kubectl logs samples --all-containers --prefix"))
	}
	s.run("kubectl delete pod samples")
}

func TestImagesOutlastPowerCutsAndDamage(t *testing.T) {
	t.Parallel()
	// On a single ID, the user can damage every file.
	s, disk := newDiskCluster(t, clusterSpec{user: testhost.UserOptions{SubIDs: testhost.NoSubIDs}}, testhost.DiskOptions{MiB: 2500})
	s = s.with("STORE="+disk.Path+"/clusters/kelp/nodes/kelp/data/lib/containerd", "BLOBS="+disk.Path+"/clusters/kelp/nodes/kelp/blobs")
	const one, two = "localhost/one:1", "localhost/two:1"
	s.saveSample("one", 1)
	s.saveSample("two", 2)
	sample := images.Sample("pulled:1", 1)
	check(t, reg.Push(t.Context(), sample))
	pulled := reg.TLS + "/" + sample.Name
	up := func(s terminal, lost ...string) {
		s.t.Helper()
		said := s.run(upCommand + " 2>&1")
		for _, ref := range []string{one, two} {
			if strings.Contains(said, ref) != strings.Contains(strings.Join(lost, " "), ref) {
				fatalf(s.t, "want %q named as lost, and no other:\n%s", lost, said)
			}
		}
	}

	s.step("a power cut", func(s terminal) {
		s.run("kelp image load two.tar")
		// Nothing that ends an overlay may follow these: it would sync the disk.
		s.startPod("pulled", pulled)
		s.run("kubectl create configmap kept; kelp image load one.tar")
		check(s.t, disk.CutPower(s.t.Context()))
		up(s)
		s.run("kubectl get configmap kept; kubectl delete pod pulled --now")
		s.checkSamples("Never", one, two, pulled)
		s.neverSays("kelp logs containerd", "repair:")
	})
	s.step("layers and small files", func(s terminal) {
		s.run(`kelp down; cd $STORE; truncate -s 10 */uuid $VAR/lib/kelp/images/*
			: >$(echo */snapshots/*/fs/pause); rm */snapshots/*/fs/files/1/7
			truncate -s 1000 $(grep -lr one:1 */snapshots/*/fs/files/0/99)
			# What a crash leaves between making a folder and recording it.
			cd */snapshots; for id in $(seq 60); do [ -e $id ] || mkdir -p $id/fs; done`)
		up(s)
		s.checkSamples("Never", one, two, pulled)
		s.equals("kelp logs containerd | grep -c 'repair:.*is damaged'", "3")
	})
	s.step("the snapshotter's database, and a layer's blob", func(s terminal) {
		s.run(`kelp down; : >$(echo $STORE/*/metadata.db)
			blob() { tar -xOf one.tar "$1" | jq -r "$2"'.digest | "blobs/" + sub(":"; "/")'; }
			truncate -s 1000 $BLOBS/../$(blob $(blob index.json .manifests[0]) .layers[0])`)
		up(s, one)
		s.prints("kelp status", one, "load them again")
		s.run("kelp image load one.tar")
		s.neverSays("kelp status", one)
		s.checkSamples("Never", one, two, pulled)
	})
	s.step("the main database", func(s terminal) {
		s.run("kelp down; truncate -s 20000 $STORE/*/meta.db")
		s.prints(upCommand+" 2>&1", "its database was damaged")
		s.neverSays("kelp status", "lost")
		s.checkSamples("IfNotPresent", one, two, pulled)
	})
	s.step("all blobs", func(s terminal) {
		s.run("kelp down; chmod u+w $STORE/*/blobs/*/*; truncate -s 0 $STORE/*/blobs/*/* $BLOBS/sha256/*")
		up(s, one, two)
		s.run("kelp image load two.tar; kelp image rm " + one)
		s.neverSays("kelp status", "lost")
		s.checkSamples("IfNotPresent", two, pulled)
	})
}

// bigImage is a script that writes $1.tar, with the image localhost/$1:1, whose
// one layer has $2 of zeros and passes through $3.
const bigImage = `cd $(mktemp -d); truncate -s $2 $1; export TAR_OPTIONS='--owner 0 --group 0'
	id=$(tar -c $1 | sha256sum | cut -c -64); tar -c $1 | $3 >layer
	jq -n --arg id sha256:$id '{os: "linux", rootfs: {type: "layers", diff_ids: [$id]}}' >config
	jq -n --arg name localhost/$1:1 '[{Config: "config", RepoTags: [$name], Layers: ["layer"]}]' >manifest.json
	tar -cf ~/$1.tar layer config manifest.json; rm -r $PWD`

func TestImagesOnADiskThatIsNearlyFull(t *testing.T) {
	t.Parallel()
	s, _ := newDiskCluster(t, clusterSpec{flags: "--nodes 2", config: "kubelet: {config: {imageMinimumGCAge: 1ms}}"}, testhost.DiskOptions{MiB: 2500})
	s = s.with("KEPT=localhost/kept:1")
	s.saveSample("kept", 1)
	s.run("kelp image load kept.tar")
	s.startPodSpec("bystander", "nodeName: kelp\ncontainers: [{name: main, image: registry.test/toolbox:1}]")
	s.run(bigImage, "plain", "100M", "cat")
	s.run(bigImage, "packed", "100M", "gzip -1")
	leave := func(s terminal, mib int) {
		s.run(`rm -f disk/filler; sync -f disk; fallocate -l $(( $(df -m --output=avail disk | tail -n 1) - $1 ))M disk/filler`, fmt.Sprint(mib))
	}
	const lists = "kelp image list; kelp image list --node kelp-2"
	const stores = `for node in kelp kelp-2; do kelp shell --name $node -- du -sm /var/lib/containerd; done | cut -f 1
		du -cm disk/image-store disk/clusters/*/nodes/*/blobs | tail -n 1 | cut -f 1`

	s.step("a load that does not fit", func(s terminal) {
		before := s.run(stores)
		for _, c := range []struct {
			free int
			load string
		}{
			{300, "kelp image load plain.tar"},
			{300, "gzip -1 <plain.tar | kelp image load -"},
			{450, "kelp image load --node kelp plain.tar"}, // The blob fits, and its files do not.
			{450, "kelp image load plain.tar"},             // The blob fits once, and not twice.
			{350, "kelp image load packed.tar"},            // Only unpacking shows its size.
		} {
			leave(s, c.free)
			if r := s.fails(c.load, "not enough disk space", "288 MiB must stay free"); strings.Contains(r.stderr, "corrupt") {
				fatalf(s.t, "%v", r)
			}
			s.eventually(fmt.Sprintf(`paste <(%s) <(echo "%s") | awk '$1 > $2 + 2 { exit 1 }'`, stores, before))
		}
		s.equals("kubectl get events -A -o name --field-selector reason=EvictionThresholdMet", "")
		s.run("kubectl exec bystander -- true")
		s.neverSays(lists, "plain", "packed")
	})
	s.step("the kubelet spares loaded images", func(s terminal) {
		s.run("kubectl delete pod bystander")
		leave(s, 200)
		s.eventually("kelp image list | awk '/toolbox/ { exit 1 }'")
		s.prints("kelp image list", "localhost/kept:1")
		s.run("rm disk/filler")
	})
	s.step("rm", func(s terminal) {
		s.run("kelp image load packed.tar")
		s.fails("kelp image rm kelp.internal/pause:1 $KEPT", "kelp's own")
		s.fails("kelp image rm Kept $KEPT", `"Kept"`)
		s.equals("kelp image rm --node kelp-2 $KEPT", "localhost/kept:1")
		s.prints("kelp image list", "localhost/kept:1")
		s.fails("kelp image rm $KEPT localhost/packed:1 absent:1", "there is no image docker.io/library/absent:1;")
		s.neverSays(lists, "localhost/")
		s.run("{ " + stores + "; } | awk '$1 > 20 { exit 1 }'")
	})
}
