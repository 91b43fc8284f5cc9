//go:build e2e

// Package dist installs a release in each way that a user may, on a Debian that
// has nothing else, and runs a pod with it. Run it with `make test-dist`, which
// builds the release here and again in a fresh clone.
package dist

import (
	"context"
	_ "embed"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"kelp/internal/host/payload"
	"kelp/test/images"
	"kelp/test/testhost"
)

const (
	release = "../../dist"
	// fromClone has what the clone installed, and the checksums of its release.
	fromClone = "../../build/test-dist"
)

var (
	debianRoot = flag.String("root", "", "a `folder` from debootstrap")
	//go:embed enter.sh
	enter string
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// run runs a script on the machine, and checks that it prints each of want.
func run(t *testing.T, dir, script string, want ...string) {
	t.Helper()
	cmd := exec.Command("bash", "-euo", "pipefail", "-c", script)
	cmd.Dir = dir
	out, err := cmd.CombinedOutput()
	expect(t, string(out), err, want)
}

func expect(t *testing.T, out string, err error, want []string) {
	t.Helper()
	t.Log(out)
	check(t, err)
	for _, w := range want {
		if !strings.Contains(out, w) {
			t.Errorf("the output lacks %q", w)
		}
	}
}

func released(t *testing.T, pattern string) string {
	t.Helper()
	names, _ := filepath.Glob(filepath.Join(release, pattern))
	if len(names) != 1 {
		t.Fatalf("want one %s from make dist, not %q", pattern, names)
	}
	name, err := filepath.Abs(names[0])
	check(t, err)
	return name
}

func TestTwoBuildsGiveTheSameFiles(t *testing.T) {
	run(t, release, "sha256sum --check SHA256SUMS; diff SHA256SUMS ../build/test-dist/SHA256SUMS", ".tar.gz: OK", ".deb: OK")
}

// runPod needs no registry: the image comes as a file.
const runPod = `
kelp up
kelp image load toolbox.tar
kelp kubectl run first --image localhost/toolbox:1
kelp kubectl wait --for condition=Ready pod/first --timeout 5m
kelp kubectl exec first -- sh -c 'echo hello from $(hostname)'
kelp delete --yes
`

func TestEachInstallationRunsAPod(t *testing.T) {
	toolbox, err := images.Toolbox.Archive(t.Context(), images.DockerArchive, "localhost/toolbox:1")
	check(t, err)
	installed := filepath.Join(t.TempDir(), "prefix.tar")
	run(t, fromClone, fmt.Sprintf("tar -cf %q -C prefix .", installed))
	const unpack = "mkdir .local; tar -xf kelp -C .local --strip-components 1; PATH=~/.local/bin:$PATH; ls .local/share/man/man1/kelp.1"
	for _, way := range []struct{ name, file, asRoot, asUser string }{
		{"tarball", released(t, "*-"+runtime.GOARCH+".tar.gz"), "", unpack},
		{"deb", released(t, "*_"+runtime.GOARCH+".deb"), "dpkg --install kelp; test -z \"$(dpkg --verify kelp)\"", "ls /usr/share/man/man1/kelp.1.gz"},
		{"make install", installed, "", unpack},
	} {
		t.Run(way.name, func(t *testing.T) {
			_, hosts := testhost.Start(t, "bare")
			u, err := hosts[0].AddUser("ann", testhost.UserOptions{SubIDs: testhost.NoSubIDs})
			check(t, err)
			check(t, u.CopyFile(way.file, "kelp"))
			check(t, u.CopyFile(toolbox, "toolbox.tar"))
			ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
			defer cancel()
			out, err := hosts[0].Root().Command(ctx, "unshare", "--mount", "sh", "-ec", enter, "enter",
				*debianRoot, u.Home, fmt.Sprint(u.UID), way.asRoot, way.asUser+runPod).CombinedOutput()
			expect(t, string(out), err, []string{"hello from first"})
		})
	}
}

func TestUninstallRemovesWhatInstallMadeAndNoMore(t *testing.T) {
	prefix := filepath.Join(t.TempDir(), "a prefix")
	// In ~/.local, share/kelp holds the user's clusters.
	const others = "bin/other share/doc/other/README share/kelp/clusters/kelp/cluster.json share/man/man1/kelpie.1"
	run(t, fromClone, fmt.Sprintf(`cp -r prefix %[1]q; test -x %[1]q/bin/kelp
		for file in %[2]s; do install -D /dev/null %[1]q/$file; done
		for time in first again; do make -C ../.. uninstall DESTDIR= PREFIX=%[1]q; done
		cd %[1]q; echo "left: $(find * ! -type d | LC_ALL=C sort | xargs);"`, prefix, others), "left: "+others+";")
}

// Emulation has no namespaces to give, so this only starts the programs.
func TestTheOtherArchitectureStartsUnderEmulation(t *testing.T) {
	for arch, qemu := range map[string]string{"amd64": "qemu-x86_64", "arm64": "qemu-aarch64"} {
		if arch == runtime.GOARCH {
			continue
		}
		dir := t.TempDir()
		run(t, dir, fmt.Sprintf("tar -xf %q --strip-components 1; %s bin/kelp version", released(t, "*-"+arch+".tar.gz"), qemu), "linux/"+arch, "v1.37.")
		unpackPayload(t, filepath.Join(dir, "bin", "kelp"), dir)
		for command, want := range map[string]string{
			"bin/kelp-kube kubectl version --client": "v1.37.",
			"bin/runc --version":                     "libseccomp: 2.",
			"bin/runsc --version":                    "runsc version",
			"bin/pause -v":                           "v1.37.",
			"bin/busybox echo ready":                 "ready",
			// nft itself wants a netlink socket at once, which qemu-user lacks.
			"lib/ld.so --library-path lib --list libexec/nft": "=> lib/libnftables.so",
		} {
			run(t, filepath.Join(dir, "payload"), qemu+" "+command, want)
		}
	}
}

// unpackPayload leaves what a kelp file carries in the folder payload of dir.
func unpackPayload(t *testing.T, file, dir string) {
	t.Helper()
	archive, err := payload.Open(file)
	check(t, err)
	defer archive.Close()
	archive.WithBuilder = true
	unpacked, err := archive.Ensure(t.Context(), dir, func() {})
	check(t, err)
	defer unpacked.Lock.Close()
	check(t, os.Rename(unpacked.Dir, filepath.Join(dir, "payload")))
}

func TestEverythingInTheBillHasItsLicence(t *testing.T) {
	run(t, t.TempDir(), fmt.Sprintf(`tar -xf %q --strip-components 1; cd share/doc/kelp
		grep -F "$(sha256sum <../../../bin/kelp | cut -d' ' -f1)" sbom.cdx.json
		jq -r '.components[] | "\(.purl) \(.name) \(.version)"' sbom.cdx.json | while read -r purl name version; do
			case $purl in
			pkg:golang/*) grep -qF "$name@$version: " licenses/go-modules ;;
			*) test -s "licenses/$name" ;;
			esac
			printf '%%s ' "$name"
		done`, released(t, "*-"+runtime.GOARCH+".tar.gz")),
		" k8s.io/kubernetes ", " gvisor.dev/gvisor ", " github.com/opencontainers/runc ", " stdlib ", "busybox-static ", " libseccomp-dev ")
}
