//go:build e2e

package e2e

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"kelp/test/images"
	"kelp/test/registry"
)

// pull starts a pod that asks the registry even for an image the node has.
func (s terminal) pull(pod, image, moreSpec string) {
	s.t.Helper()
	s.createPod(pod, fmt.Sprintf("containers: [{name: main, image: %q, imagePullPolicy: Always}]\n%s", image, moreSpec))
}

func TestPullFromPlainTLSAndPrivateRegistries(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	s.run(`kubectl create secret docker-registry login --docker-server "$1" --docker-username "$2" --docker-password "$3"`,
		reg.Private, registry.Username, reg.Password)
	s.pull("plain", reg.Plain+"/toolbox:1", "")
	s.pull("tls", reg.TLS+"/toolbox:1", "")
	s.pull("with-login", reg.Private+"/toolbox:1", "imagePullSecrets: [{name: login}]")
	s.pull("without-login", reg.Private+"/toolbox:1", "")
	s.pull("unknown-authority", reg.Host.IPv4.String()+"/toolbox:1", "")
	s.pull("missing", reg.TLS+"/missing:1", "")

	s.await("--for=condition=Ready pod/plain pod/tls pod/with-login")
	s.awaitEvent("without-login", "Failed to pull", "authoriz")
	s.awaitEvent("unknown-authority", "Failed to pull", "unknown authority")
	s.awaitEvent("missing", "Failed to pull", "not found")
}

func (s terminal) dockerLogin() {
	s.t.Helper()
	auth := base64.StdEncoding.EncodeToString([]byte(registry.Username + ":" + reg.Password))
	s.write(".docker/config.json", fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, reg.Private, auth))
}

func TestPullWithMirrorProxyAndHostLogin(t *testing.T) {
	t.Parallel()
	s := newUser(t, newHost(t), "ann", ordinary)
	s.reportOnFailure()
	var proxy tunnelProxy
	serveHTTP(t, s.Host, "127.0.0.1:3128", &proxy)
	s.dockerLogin()
	s.write("ca.crt", reg.CA)
	proxied := reg.Host.IPv4.String()
	s.write("kelp.yaml", fmt.Sprintf(`apiVersion: kelp/v1
images:
  hostCredentials: true
  registries:
    mirrored.test: {mirrors: ["http://%s"]}
    %s: {ca: ca.crt}
    %s: {ca: ca.crt}
`, reg.Plain, reg.Private, proxied))
	s.run("HTTPS_PROXY=http://127.0.0.1:3128 NO_PROXY=" + reg.TLS + " " + upCommand + " --config kelp.yaml")

	s.pull("mirrored", "mirrored.test/toolbox:1", "")
	s.pull("private", reg.Private+"/toolbox:1", "")
	s.pull("proxied", proxied+"/server:1", "")
	s.await("--for=condition=Ready pod/mirrored pod/private pod/proxied")
	if _, ok := proxy.asked.Load(proxied + ":443"); !ok {
		t.Error("the pull did not use HTTPS_PROXY")
	}
	if _, ok := proxy.asked.Load(reg.Private); ok {
		t.Error("the pull ignored NO_PROXY")
	}
	// The search must find the password where it belongs, in either form.
	for _, script := range []string{"cat .docker/config.json", "kelp shell -- cat /etc/kelp/settings.json"} {
		if !holdsSecret([]byte(s.run(script)), reg.Password) {
			t.Fatalf("the search misses the password in the output of: %s", script)
		}
	}
	s.run("kelp down")
	searched := 0
	check(t, filepath.WalkDir(s.Path(stateDir+"/clusters"), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		data, err := os.ReadFile(path)
		if holdsSecret(data, reg.Password) {
			t.Errorf("the password is on disk, in %s", path)
		}
		if entry.Name() == "containerd.log" && bytes.Contains(data, []byte(reg.Private)) {
			searched++
		}
		return err
	}))
	if searched == 0 {
		t.Error("the search did not reach the log of the pull")
	}
}

// holdsSecret finds a secret as it is, and at each of the three places that it
// can have in base64.
func holdsSecret(data []byte, secret string) bool {
	forms := []string{secret}
	for skip := range 3 {
		whole := []byte(secret[skip:][:(len(secret)-skip)/3*3])
		forms = append(forms, base64.StdEncoding.EncodeToString(whole), base64.URLEncoding.EncodeToString(whole))
	}
	return slices.ContainsFunc(forms, func(form string) bool { return bytes.Contains(data, []byte(form)) })
}

// saveImage puts an image in the user's home, as docker save would. It is the
// server with a last layer of its own, which has the file /name.
func (s terminal) saveImage(format images.Format, ref, file string) {
	s.t.Helper()
	im := images.Server
	im.Layers = append(slices.Clip(im.Layers), images.Layer{Files: []images.File{{Path: "/name", Content: ref}}})
	archive, err := im.Archive(s.t.Context(), format, ref)
	check(s.t, err)
	check(s.t, s.CopyFile(archive, file))
}

func TestImageLoad(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	for _, c := range []struct {
		name   string
		format images.Format
		load   string
	}{
		{"docker", images.DockerArchive, `kelp image load "$1"`},
		{"oci", images.OCIArchive, `kelp image load "$1"`},
		{"docker-gzip-pipe", images.DockerArchive, `gzip -1 <"$1" | kelp image load -`},
		{"oci-zstd", images.OCIArchive, `zstd -q "$1"; kelp image load "$1.zst"`},
	} {
		file, ref := c.name+" image.tar", "localhost/loaded:"+c.name
		s.saveImage(c.format, ref, file)
		if r := s.try(c.load, file); r.code != 0 || !strings.Contains(r.stdout+r.stderr, ref) {
			t.Fatalf("%v\nwant it to name %s", r, ref)
		}
		s.prints("kelp image list", ref)
		s.run(`kubectl run "$1" --image "$2" --image-pull-policy Never`, c.name, ref)
	}
	s.await("--for=condition=Ready pods --all")
	s.equals("kubectl exec oci-zstd -- cat /name", "localhost/loaded:oci-zstd")
}

func TestImageLoadRefusesBadArchives(t *testing.T) {
	t.Parallel()
	s := sharedCluster(t)
	// The damage in the docker-archive is to a layer that the node then has.
	s.startPod("server", "registry.test/server:1")
	s.saveImage(images.DockerArchive, "localhost/broken:docker", "whole-docker.tar")
	s.saveImage(images.OCIArchive, "localhost/broken:oci", "whole-oci.tar")
	s.run(`: >empty.tar
		echo 'not an archive' >text.tar
		tar -cf unrelated.tar text.tar
		gzip -1 <whole-docker.tar >whole.tgz
		head -c 100000 whole.tgz >cut.tgz
		for format in docker oci; do
			head -c 2000000 whole-$format.tar >cut-$format.tar
		done
		cp whole-docker.tar damaged-docker.tar
		echo damage | dd of=damaged-docker.tar bs=1 seek=2500000 conv=notrunc status=none
		cd $(mktemp -d); tar -xf ~/whole-oci.tar
		blob() { jq -r "$1"'.digest | "blobs/" + sub(":"; "/")' "$2"; }
		echo damage >>"$(blob .layers[-1] "$(blob .manifests[0] index.json)")"
		tar -cf ~/damaged-oci.tar *`)
	for file := range strings.FieldsSeq("absent.tar empty.tar text.tar unrelated.tar cut.tgz cut-docker.tar cut-oci.tar damaged-docker.tar damaged-oci.tar") {
		if r := s.try("kelp image load " + file); r.code != 1 || !strings.Contains(r.stderr, file) {
			t.Errorf("%v\nwant exit 1 and the file's name", r)
		}
	}
	if list := s.run("kelp image list"); strings.Contains(list, "localhost/broken") {
		t.Errorf("a bad archive left an image:\n%s", list)
	}
	s.run("kelp image load whole-docker.tar whole-oci.tar")
	s.prints("kelp image list", "localhost/broken:docker", "localhost/broken:oci")
}
