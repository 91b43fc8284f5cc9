package rootimage

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/opencontainers/go-digest"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func eachFile(r io.Reader, see func(*tar.Header, []byte)) {
	for archive := tar.NewReader(r); ; {
		h, err := archive.Next()
		if err == io.EOF {
			return
		}
		see(must(h, err), must(io.ReadAll(archive)))
	}
}

// convert returns the image's config, and a line on each of its files.
func convert(t *testing.T, r io.Reader) (image oci.Image, files map[string]string, _ error) {
	t.Helper()
	root, _ := Detect(r)
	if root == nil {
		return image, nil, io.ErrNoProgress
	}
	archive, _, err := root.Convert(t.Context(), t.TempDir())
	if err != nil {
		return image, nil, err
	}
	defer archive.Close()
	parts := map[string][]byte{}
	eachFile(archive, func(h *tar.Header, data []byte) { parts[h.Name] = data })
	var index oci.Index
	var manifest oci.Manifest
	must(0, json.Unmarshal(parts[oci.ImageIndexFile], &index))
	must(0, json.Unmarshal(parts[blobName(index.Manifests[0])], &manifest))
	must(0, json.Unmarshal(parts[blobName(manifest.Config)], &image))
	files = map[string]string{}
	eachFile(must(gzip.NewReader(bytes.NewReader(parts[blobName(manifest.Layers[0])]))), func(h *tar.Header, data []byte) {
		files[h.Name] = describe(h.Typeflag, h.Mode, h.Linkname+string(data))
	})
	return image, files, nil
}

func describe(kind byte, mode int64, content string) string {
	return fmt.Sprintf("%c %o %.19s", kind, mode, digest.FromString(content))
}

func TestSIF(t *testing.T) {
	file := must(os.Open("testdata/sample.sif"))
	defer file.Close()
	for name, r := range map[string]io.Reader{"file": file, "pipe": bytes.NewReader(must(os.ReadFile(file.Name())))} {
		image, files, err := convert(t, r)
		if err != nil {
			t.Fatal(err)
		}
		for path, want := range map[string]string{
			"tmp":         describe(tar.TypeDir, 0o1777, ""),
			"data/a":      describe(tar.TypeReg, 0o2750, "hello\n"),
			"data/b":      describe(tar.TypeLink, 0o2750, "data/a"),
			"data/link":   describe(tar.TypeSymlink, 0o777, "a"),
			"data/fifo":   describe(tar.TypeFifo, 0o644, ""),
			"data/sparse": describe(tar.TypeReg, 0o644, strings.Repeat("\x00", 300000)+"end\n"),
		} {
			if files[path] != want {
				t.Errorf("%s: %s is %q, want %q", name, path, files[path], want)
			}
		}
		if c := image.Config; image.Architecture != "amd64" || !slices.Equal(c.Entrypoint, []string{"/" + runscript}) || !slices.Contains(c.Env, "GREETING=hello world") {
			t.Errorf("%s: got %+v", name, image)
		}
	}
}

func TestDamagedSIFDoesNotCrash(t *testing.T) {
	whole := must(os.ReadFile("testdata/sample.sif"))
	if _, _, err := convert(t, bytes.NewReader(whole[:len(whole)-100])); err == nil || !strings.Contains(err.Error(), "truncated") {
		t.Errorf("got %v for a truncated file", err)
	}
	random, refused := rand.New(rand.NewPCG(1, 2)), 0
	starts := []int{len(sifMagic) + sifMagicAt, bytes.Index(whole, []byte("hsqs"))}
	for i := range 200 {
		damaged := slices.Clone(whole)
		damaged[starts[i%2]+random.IntN(100+i%2*500)] ^= 1 << random.IntN(8)
		if _, _, err := convert(t, bytes.NewReader(damaged)); err != nil {
			refused++
		}
	}
	if refused < 50 {
		t.Errorf("only %d were refused", refused)
	}
}

func TestFoldersAndTheirTarsAgree(t *testing.T) {
	work := t.TempDir()
	shell := func(script string) []byte {
		cmd := exec.Command("sh", "-ec", script)
		cmd.Dir = work
		return must(cmd.Output())
	}
	shell("umask 022; mkdir -p fs/app fs/usr/bin; cd fs; echo one >app/a; ln app/a usr/bin/b; ln -s /usr/bin bin; chmod 1777 app")
	var packed bytes.Buffer
	must(0, Pack(&packed, filepath.Join(work, "fs")))
	_, want, err := convert(t, &packed)
	if err != nil || len(want) != 6 || want["usr/bin/b"] != describe(tar.TypeLink, 0o644, "app/a") || want["bin"] != describe(tar.TypeSymlink, 0o777, "/usr/bin") {
		t.Fatal(want, err)
	}
	for _, script := range []string{"tar --sort=name -cC fs .", "tar --sort=name -cz fs", "cp -a fs root; tar --sort=name -c root"} {
		if _, got, err := convert(t, bytes.NewReader(shell(script))); err != nil || !maps.Equal(got, want) {
			t.Errorf("%s: got %v, %v, want %v", script, got, err, want)
		}
	}
	if _, _, err := convert(t, bytes.NewReader(shell("tar -cz fs | head -c -4"))); err == nil {
		t.Error("a truncated tar was taken")
	}
	for _, script := range []string{"touch oci-layout; tar -c oci-layout -C fs usr", "tar -cC fs app", "echo text", ":"} {
		data := shell(script)
		if root, whole := Detect(bytes.NewReader(data)); root != nil || !bytes.Equal(must(io.ReadAll(whole)), data) {
			t.Errorf("%s: it was not passed on whole", script)
		}
	}
}

// The shell is the judge of what a script sets.
func TestVariablesAreTheShells(t *testing.T) {
	for script, isPlain := range map[string]bool{
		"  export A=1\n# note\nB='x $A'  # more\nexport B":   true,
		`export PATH=/opt/bin:$PATH`:                         true,
		`export A="${A:-"en US"}"`:                           true,
		`export A="${A:-}"`:                                  true,
		"export A=one\nexport A=\"$A \\\"two\\\" \\$x \\n\"": true,
		`export A=/lib${A:+:$A}`:                             true,
		`export A=$(echo one)`:                               false,
		"export A=`echo one`":                                false,
		"export A=1 B=2":                                     false,
		"export A=1; . /opt/setup":                           false,
		"export A=$HOME/x":                                   false,
		"export A=~/x":                                       false,
		"export A=\"one\ntwo\"":                              false,
		"export A=one\\\ntwo":                                false,
		"export A=$$":                                        false,
		"if false; then\nexport A=1\nfi":                     false,
	} {
		env, plain := assign([]string{defaultPath}, script)
		if plain != isPlain {
			t.Errorf("%q: plain is %t", script, plain)
		}
		cmd := exec.Command("sh", "-c", script+"\n/usr/bin/env")
		if cmd.Env = []string{defaultPath}; plain {
			want := slices.DeleteFunc(strings.Split(string(must(cmd.Output())), "\n"), func(v string) bool {
				return !strings.HasPrefix(v, "A=") && !strings.HasPrefix(v, "B=") && !strings.HasPrefix(v, "PATH=")
			})
			if slices.Sort(want); !slices.Equal(slices.Sorted(slices.Values(env)), want) {
				t.Errorf("%q: got %q, want %q", script, env, want)
			}
		}
	}
}
