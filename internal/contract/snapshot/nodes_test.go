package snapshot_test

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"

	"kelp/internal/contract/snapshot"
	"kelp/internal/contract/snapshotpack"
)

// newWorker returns a worker's data, and the part that it sends.
func newWorker(t *testing.T) (data string, part []byte) {
	data = newData(t)
	put(t, filepath.Join(data, claim, "table"), "the worker's")
	put(t, filepath.Join(data, claim, "sparse"), "start")
	check(t, os.Truncate(filepath.Join(data, claim, "sparse"), 8<<20))
	check(t, os.Link(filepath.Join(data, claim, "table"), filepath.Join(data, claim, "twin")))
	var sent bytes.Buffer
	p := snapshotpack.NewPacker(&sent, data)
	check(t, allVolumes(p))
	check(t, p.Close())
	return data, sent.Bytes()
}

// withWorker is what a node with the data own sends, if it has a worker.
func withWorker(t *testing.T, own string, part []byte) (io.Reader, error) {
	var sent bytes.Buffer
	p := snapshotpack.NewPacker(&sent, own)
	check(t, p.Keys())
	w, err := p.Objects(1)
	check(t, err)
	_, err = w.Write([]byte{1})
	check(t, err)
	check(t, allVolumes(p))
	if err := p.Part("worker", bytes.NewReader(part)); err != nil {
		return nil, err
	}
	return &sent, p.Close()
}

func TestEachNodeGetsItsOwnFiles(t *testing.T) {
	own, blob := newData(t), "blobs/sha256/"+digest.FromString("layer").Encoded()
	worker, part := newWorker(t)
	write := func(layer string) []byte {
		sent, err := withWorker(t, own, part)
		check(t, err)
		var file bytes.Buffer
		_, err = snapshot.Write(&file, manifest(t), sent, func(write snapshot.FileWriter) error {
			return write(blob, int64(len(layer)), strings.NewReader(layer))
		})
		check(t, err)
		return file.Bytes()
	}
	to := snapshot.Places{Nodes: map[string]snapshot.Place{"": {t.TempDir(), true}, "worker": {t.TempDir(), true}}, Registry: t.TempDir()}
	check(t, snapshot.Extract(bytes.NewReader(write("layer")), to))
	for node, data := range map[string]string{"": own, "worker": worker} {
		if want, got := describe(t, filepath.Join(data, claim)), describe(t, filepath.Join(to.Nodes[node].Data, claim)); !slices.Equal(got, want) {
			t.Errorf("node %q has %q, want %q", node, got, want)
		}
	}
	if keys, _ := filepath.Glob(to.Nodes["worker"].Data + "/lib/kelp/pki/*"); len(keys) > 0 {
		t.Errorf("the worker has %q", keys)
	}
	if text, err := os.ReadFile(filepath.Join(to.Registry, blob)); string(text) != "layer" {
		t.Errorf("the registry has %q: %v", text, err)
	}
	if _, err := snapshot.Verify(bytes.NewReader(write("other"))); !strings.Contains(fmt.Sprint(err), "does not have that digest") {
		t.Errorf("with a wrong blob: %v", err)
	}
}

// The fixture is from a cluster with a worker and a registry. It must never be made anew.
func TestFormat2WithNodesReads(t *testing.T) {
	file, err := os.ReadFile("testdata/format2-nodes.kelp")
	check(t, err)
	s, err := snapshot.Verify(bytes.NewReader(file))
	check(t, err)
	if !slices.Equal(s.Saved(), []string{"kelp-2"}) || len(s.Unsaved()) > 0 || s.HasFiles || s.Others["kelp-2"].UID.ID != 999 {
		t.Errorf("summary: %+v", s)
	}
	to := snapshot.Places{Nodes: map[string]snapshot.Place{"kelp-2": {Data: t.TempDir()}}, Registry: t.TempDir()}
	check(t, snapshot.Extract(bytes.NewReader(file), to))
	if text, err := os.ReadFile(to.Nodes["kelp-2"].Data + "/lib/kelp/root/data/file"); string(text) != "second\n" {
		t.Errorf("the worker has %q: %v", text, err)
	}
	if index, err := os.ReadFile(to.Registry + "/index.json"); !bytes.Contains(index, []byte(`"tiny:1"`)) {
		t.Errorf("the registry has %s: %v", index, err)
	}
}

func TestAPartReachesNothingElse(t *testing.T) {
	own := newData(t)
	_, sound := newWorker(t)
	sent, err := withWorker(t, own, sound)
	check(t, err)
	var whole bytes.Buffer
	_, err = snapshot.Write(&whole, manifest(t), sent, nil)
	check(t, err)
	const prefix = "nodes/worker/"
	for _, h := range []tar.Header{
		{Name: "keys/ca.key"}, {Name: "etcd.db"}, {Name: "snapshot.json"}, {Name: "registry/index.json"},
		{Name: "nodes/other/var/lib/app/new"}, {Name: "../../keys/ca.key"}, {Name: "../other/var/new"},
		{Name: "var/lib/kelp/pki/ca.key"}, {Name: "var/lib/kelp/restore.db"},
		{Name: "var/new", Typeflag: tar.TypeLink, Linkname: "keys/ca.key"},
		{Name: "var/new", Typeflag: tar.TypeLink, Linkname: "../../var/" + claim + "/table"},
	} {
		before := func(report string, h tar.Header) func(*tar.Writer, *tar.Header, []byte) []byte {
			return func(out *tar.Writer, next *tar.Header, content []byte) []byte {
				if next.Name == report && h.Linkname != "" {
					check(t, out.WriteHeader(&h))
				} else if next.Name == report {
					check(t, snapshot.WriteFile(out, h.Name, []byte("x")))
				}
				return content
			}
		}
		part, err := zstd.DecodeTo(nil, rewrite(t, zstd.EncodeTo(nil, sound), before(snapshot.ReportEntry, h)))
		check(t, err)
		if _, err := withWorker(t, own, part); err == nil {
			t.Errorf("a worker may send %s %s", h.Name, h.Linkname)
		}
		h.Name = prefix + h.Name
		if _, err := snapshot.Verify(bytes.NewReader(rewrite(t, whole.Bytes(), before(prefix+snapshot.ReportEntry, h)))); err == nil {
			t.Errorf("a file may have %s %s", h.Name, h.Linkname)
		}
	}
	if _, err := withWorker(t, own, sound[:bytes.Index(sound, []byte(snapshot.ReportEntry))]); !strings.Contains(fmt.Sprint(err), "lacks report.json") {
		t.Errorf("with a part that ends early: %v", err)
	}
}

func TestFormat1LosesNoVolume(t *testing.T) {
	own, restored, m := newData(t), t.TempDir(), manifest(t)
	worker, part := newWorker(t)
	sent, err := withWorker(t, own, part)
	check(t, err)
	var file bytes.Buffer
	m.Format = 1
	_, err = snapshot.Write(&file, m, sent, nil)
	check(t, err)
	rewrite(t, file.Bytes(), func(_ *tar.Writer, h *tar.Header, content []byte) []byte {
		if h.PAXRecords[snapshot.SparseRecord] != "" || slices.ContainsFunc([]string{"nodes/", "var/log", "var/tmp"}, func(p string) bool { return strings.HasPrefix(h.Name, p) }) {
			t.Errorf("the first release cannot read %s", h.Name)
		}
		return content
	})
	check(t, extract(file.Bytes(), restored, true))
	saved := snapshot.InData(m.Format1Folder())
	for dir, was := range map[string]string{
		claim: filepath.Join(own, claim), saved + "/kelp/var/log/app": own + "/log/app", saved + "/worker/var/" + claim: filepath.Join(worker, claim),
	} {
		if want, got := describe(t, was), describe(t, filepath.Join(restored, dir)); !slices.Equal(got, want) {
			t.Errorf("%s has %q, want %q", dir, got, want)
		}
	}
}
