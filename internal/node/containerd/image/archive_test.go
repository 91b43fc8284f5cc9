package image

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/plugins/content/local"
	"github.com/containerd/platforms"
	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/ulikunitz/xz"

	"kelp/internal/sys/decompress"
)

// unlabelled is a store that takes labels and forgets them.
type unlabelled struct{ content.Store }

func (unlabelled) Update(_ context.Context, info content.Info, _ ...string) (content.Info, error) {
	return info, nil
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func newStore(t *testing.T) content.Store { return unlabelled{must(local.NewStore(t.TempDir()))} }

func dockerArchive(name string, seed byte) ([]byte, digest.Digest) {
	program := make([]byte, 3<<20)
	must(rand.NewChaCha8([32]byte{seed}).Read(program[:4096]))
	data, id, err := oneFileImage(name, "0", file{"app", program})
	return must(data, err), id
}

// ociArchive has one image, and lets edit change its files' content.
func ociArchive(ref, arch string, edit func([]byte) []byte) []byte {
	files := []file{{"oci-layout", []byte(`{"imageLayoutVersion":"1.0.0"}`)}}
	blob := func(mediaType string, data []byte) ocispec.Descriptor {
		d := digest.FromBytes(data)
		files = append(files, file{"blobs/sha256/" + d.Encoded(), edit(data)})
		return ocispec.Descriptor{MediaType: mediaType, Digest: d, Size: int64(len(data))}
	}
	manifest := blob(ocispec.MediaTypeImageManifest, must(json.Marshal(ocispec.Manifest{
		Config: blob(ocispec.MediaTypeImageConfig, []byte(`{"os":"linux","architecture":"`+arch+`"}`)),
		Layers: []ocispec.Descriptor{blob(ocispec.MediaTypeImageLayer, []byte("layer"))},
	})))
	manifest.Annotations = map[string]string{ocispec.AnnotationRefName: ref}
	index := must(json.Marshal(ocispec.Index{Manifests: []ocispec.Descriptor{manifest}}))
	return must(tarOf(append(files, file{"index.json", index})...))
}

func compressed(data []byte, with func(io.Writer) io.WriteCloser) []byte {
	var buf bytes.Buffer
	w := with(&buf)
	must(w.Write(data))
	must(0, w.Close())
	return buf.Bytes()
}

func withGzip(w io.Writer) io.WriteCloser { return gzip.NewWriter(w) }

func TestReadArchiveInEachCompression(t *testing.T) {
	plain, id := dockerArchive("app:v1", 1)
	for name, data := range map[string][]byte{
		"plain":                      plain,
		"gzip":                       compressed(plain, withGzip),
		"zstd":                       compressed(plain, func(w io.Writer) io.WriteCloser { return must(zstd.NewWriter(w)) }),
		"gzip with three zeros":      append(compressed(plain, withGzip), 0, 0, 0),
		"gzip with a block of zeros": append(compressed(plain, withGzip), make([]byte, 10240)...),
		"gzip in two members":        append(compressed(plain[:1000], withGzip), compressed(plain[1000:], withGzip)...),
		"xz":                         compressed(plain, func(w io.Writer) io.WriteCloser { return must(xz.NewWriter(w)) }),
	} {
		found, err := readArchive(t.Context(), newStore(t), iotest.HalfReader(bytes.NewReader(data)), "")
		if err != nil || len(found) != 1 || found[0].Name != "docker.io/library/app:v1" || found[0].id != id {
			t.Errorf("%s: got %+v, %v", name, found, err)
		}
	}
	// The standard library cannot write bzip2.
	r := must(decompress.Reader(strings.NewReader("\x42\x5a\x68\x39\x31\x41\x59\x26\x53\x59\x9f\x25\x54\x89\x00\x00\x00\x81\x80\x02\x0c\x40\x00\x20\x00\x21\x9a\x68\x33\x4d\x07\x3c\x5d\xc9\x14\xe1\x42\x42\x7c\x95\x52\x24")))
	if got := string(must(io.ReadAll(r))); got != "kelp" {
		t.Errorf("bzip2: got %q", got)
	}
}

func TestReadArchiveNamesTheFault(t *testing.T) {
	good, _ := dockerArchive("app:v1", 1)
	zipped := compressed(good, withGzip)
	badSum := bytes.Clone(zipped)
	badSum[len(badSum)-6]++
	arch, same := platforms.DefaultSpec().Architecture, bytes.Clone
	for _, c := range []struct {
		data []byte
		want string
	}{
		{nil, "it is empty"},
		{[]byte("hello"), "is no tar file"},
		{bytes.Repeat([]byte("hello"), 500), "is no tar file"},
		{good[:len(good)/2], "truncated"},
		{zipped[:len(zipped)/2], "truncated"},
		{badSum, "checksum"},
		{slices.Concat(good, zipped), "more data follows"},
		{slices.Concat(good, good[:len(good)/2]), "more data follows the end of the archive: the archive is truncated"},
		{slices.Concat(zipped, good), "gzip: invalid header"},
		{must(tarOf(file{"etc/passwd", []byte("x")})), "neither manifest.json nor oci-layout"},
		{ociArchive("", arch, same), "has no name"},
		{ociArchive("v1", arch, same), "has no name"},
		{ociArchive("App:v1", arch, same), `"App:v1"`},
		{ociArchive("app:v1", "mips", same), "is for linux/mips"},
		{ociArchive("app:v1", arch, func(b []byte) []byte { return bytes.Replace(b, []byte("layer"), []byte("layEr"), 1) }), "lacks blob"},
	} {
		if _, err := readArchive(t.Context(), newStore(t), bytes.NewReader(c.data), ""); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want an error with %q", err, c.want)
		}
	}
	if _, err := readArchive(t.Context(), newStore(t), bytes.NewReader(ociArchive("app:v1", arch, same)), ""); err != nil {
		t.Errorf("the undamaged OCI archive: %v", err)
	}
}

func TestTruncatedArchiveLeavesNothingInTheNext(t *testing.T) {
	cs := newStore(t)
	first, _ := dockerArchive("first:v1", 1)
	if _, err := readArchive(t.Context(), cs, bytes.NewReader(first[:len(first)/2]), ""); err == nil {
		t.Fatal("read half an archive")
	}
	second, _ := dockerArchive("second:v1", 2)
	if _, err := readArchive(t.Context(), cs, bytes.NewReader(second), ""); err != nil {
		t.Fatal(err)
	}
}

func TestJoinedArchivesAreReadWhole(t *testing.T) {
	first, _ := dockerArchive("first:v1", 1)
	second, _ := dockerArchive("second:v1", 2)
	newer, id := dockerArchive("first:v1", 3)
	for name, data := range map[string][]byte{
		"plain": slices.Concat(first, make([]byte, 9216), second, newer),
		"gzip":  slices.Concat(compressed(first, withGzip), compressed(second, withGzip), compressed(newer, withGzip)),
	} {
		found, err := readArchive(t.Context(), newStore(t), bytes.NewReader(data), "")
		if err != nil || len(found) != 2 || found[0].id != id || found[1].Name != "docker.io/library/second:v1" {
			t.Errorf("%s: got %+v, %v", name, found, err)
		}
	}
}

func TestTagNamesTheOneImage(t *testing.T) {
	named, _ := dockerArchive("first:v1", 1)
	nameless := ociArchive("v1", platforms.DefaultSpec().Architecture, bytes.Clone)
	for _, data := range [][]byte{named, nameless} {
		found, err := readArchive(t.Context(), newStore(t), bytes.NewReader(data), "app")
		if err != nil || len(found) != 1 || found[0].Name != "docker.io/library/app:latest" || !IsLoaded(found[0].Image) {
			t.Errorf("got %+v, %v", found, err)
		}
	}
	if _, err := readArchive(t.Context(), newStore(t), bytes.NewReader(slices.Concat(named, nameless)), "app"); err == nil || !strings.Contains(err.Error(), "the archive has 2") {
		t.Errorf("two images: got %v", err)
	}
}
