package snapshot_test

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/sys/unix"

	"kelp/internal/contract/addrs"
	"kelp/internal/contract/idblock"
	"kelp/internal/contract/snapshot"
	"kelp/internal/contract/snapshotpack"
	"kelp/test/testns"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func put(t testing.TB, path, content string) {
	t.Helper()
	check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	check(t, os.WriteFile(path, []byte(content), 0o644))
}

const claim = "lib/kelp/volumes/pvc-1"

// newData returns a node's data with keys, a claim, and files of the node's own.
func newData(t testing.TB) string {
	data := t.TempDir()
	for _, file := range snapshot.Keys {
		put(t, filepath.Join(data, snapshot.InData(file)), file)
	}
	for _, file := range []string{claim + "/table", "lib/kelp/root/data/file", "lib/app/file", "lib/kubelet/own", "log/pods/own", "lib/kelp/ids/own", "log/app/file", "tmp/app/file"} {
		put(t, filepath.Join(data, file), file)
	}
	return data
}

func manifest(t testing.TB) snapshot.Manifest {
	addresses, err := addrs.Choose(addrs.Plan{}, nil)
	check(t, err)
	return snapshot.Manifest{Architecture: runtime.GOARCH, Node: "kelp", MachineID: strings.Repeat("0", 32), Addresses: addresses}
}

// save returns a snapshot of data, with the volumes that pack writes.
func save(t testing.TB, data string, pack func(*snapshotpack.Packer) error) ([]byte, *snapshot.Summary) {
	t.Helper()
	var fromNode, file bytes.Buffer
	p := snapshotpack.NewPacker(&fromNode, data)
	check(t, p.Keys())
	w, err := p.Objects(7)
	check(t, err)
	_, err = io.WriteString(w, "objects")
	check(t, err)
	check(t, pack(p))
	check(t, p.Close())
	s, err := snapshot.Write(&file, manifest(t), &fromNode, nil)
	check(t, err)
	return file.Bytes(), s
}

func extract(file []byte, data string, keepOwners bool) error {
	return snapshot.Extract(bytes.NewReader(file), snapshot.Places{Nodes: map[string]snapshot.Place{"": {data, keepOwners}}})
}

func allVolumes(p *snapshotpack.Packer) error { return p.Volumes(nil, time.Now().Add(time.Hour)) }

// describe spells all that a snapshot keeps of the files below dir.
func describe(t *testing.T, dir string) (lines []string) {
	check(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		check(t, err)
		st, content := info.Sys().(*syscall.Stat_t), ""
		if info.Mode().IsRegular() {
			text, err := os.ReadFile(path)
			check(t, err)
			content = fmt.Sprintf("%d names, %d bytes, %q", st.Nlink, len(text), bytes.Trim(text, "\x00"))
		}
		target, _ := os.Readlink(path)
		attribute := make([]byte, 16)
		n, _ := unix.Lgetxattr(path, "user.mark", attribute)
		lines = append(lines, fmt.Sprintf("%q %v %d:%d %v %s %s %q", path[len(dir):], info.Mode(), st.Uid, st.Gid, info.ModTime(), target, content, attribute[:max(n, 0)]))
		return nil
	}))
	return lines
}

func TestVolumesComeBackAsTheyWere(t *testing.T) {
	data, restored := newData(t), t.TempDir()
	in := func(name string) string { return filepath.Join(data, claim, name) }
	put(t, in("deep/"+strings.Repeat("long ", 40)+"/\xff\n"), "odd name")
	put(t, in("sparse"), "start")
	check(t, os.Truncate(in("sparse"), 8<<20))
	check(t, os.Link(in("table"), in("twin")))
	check(t, os.Symlink("/etc/passwd", in("link")))
	check(t, unix.Mkfifo(in("pipe"), 0o640))
	_ = unix.Setxattr(in("table"), "user.mark", []byte("\x00binary"), 0) // Not every file system has them.
	if testns.HasIDs(t) {
		check(t, os.Lchown(in("link"), 5, 6))
		check(t, os.Chown(in("table"), 999, 65534))
	}
	check(t, os.Chmod(in("table"), 0o750|fs.ModeSetuid))
	check(t, os.Chmod(in("deep"), 0o777|fs.ModeSticky))

	file, _ := save(t, data, allVolumes)
	s, err := snapshot.Verify(bytes.NewReader(file))
	check(t, err)
	if s.Claims != 1 || len(s.Warnings) > 0 || s.Bytes > 1<<20 || !bytes.HasSuffix(s.CA, []byte("/ca.crt")) {
		t.Errorf("summary: %+v", s)
	}
	check(t, extract(file, restored, true))
	for _, dir := range []string{"lib/kelp/volumes", "lib/kelp/root", "lib/app", "log/app", "tmp"} {
		if want, got := describe(t, filepath.Join(data, dir)), describe(t, filepath.Join(restored, dir)); !slices.Equal(got, want) {
			t.Errorf("%s:\n%s\nwant:\n%s", dir, strings.Join(got, "\n"), strings.Join(want, "\n"))
		}
	}
	for _, own := range []string{"lib/kubelet", "log/pods", snapshot.InData(snapshot.PendingImages), "lib/kelp/ids"} {
		if _, err := os.Lstat(filepath.Join(restored, own)); err == nil {
			t.Errorf("%s is the node's own, and was restored", own)
		}
	}
	var st unix.Stat_t
	if err := unix.Stat(filepath.Join(restored, claim, "sparse"), &st); err != nil || st.Blocks*512 > 4<<20 {
		t.Errorf("the sparse file takes %d blocks: %v", st.Blocks, err)
	}
	if err := unix.Stat(filepath.Join(restored, "lib/kelp/pki/ca.key"), &st); err != nil || st.Mode&0o777 != 0o600 {
		t.Errorf("the key has the mode %o: %v", st.Mode, err)
	}
}

// The fixture is from a cluster of two nodes. It must never be made anew.
func TestFormat1Reads(t *testing.T) {
	file, err := os.ReadFile("testdata/format1.kelp")
	check(t, err)
	s, err := snapshot.Verify(bytes.NewReader(file))
	check(t, err)
	if s.Node != "kelp" || !s.Volumes || s.Config.Nodes.Count != 2 || s.UID.ID != 999 || !slices.Equal(s.OtherNodes, []string{"kelp-2"}) {
		t.Errorf("summary: %+v", s)
	}
	restored := t.TempDir()
	check(t, extract(file, restored, false))
	note, err := os.ReadFile(filepath.Join(restored, "lib/kelp/volumes/pvc-d607e2da-3bc5-4a1b-aa28-798f2221b66b/note"))
	if string(note) != "remembered\n" {
		t.Errorf("the volume has %q: %v", note, err)
	}
}

// The fixture has an image and a sparse file. It must never be made anew.
func TestFormat2Reads(t *testing.T) {
	file, err := os.ReadFile("testdata/format2.kelp")
	check(t, err)
	s, err := snapshot.Verify(bytes.NewReader(file))
	check(t, err)
	if s.Format != 2 || s.Parts != (snapshot.Parts{true, true, true}) || !s.HasFiles || !slices.Equal(s.LoadedImages, []string{"localhost/tiny:1"}) {
		t.Errorf("summary: %+v", s)
	}
	restored := t.TempDir()
	check(t, extract(file, restored, false))
	if info, err := os.Stat(filepath.Join(restored, "lib/kelp/root/data/holes")); err != nil || info.Size() != 50<<30+4 {
		t.Errorf("the sparse file is %v: %v", info, err)
	}
	if images, err := os.ReadFile(filepath.Join(restored, snapshot.InData(snapshot.PendingImages))); s.ImagesFit() && !bytes.Contains(images, []byte(`"localhost/tiny:1"`)) {
		t.Errorf("the node's archive lacks the image's name: %v", err)
	}
}

func TestShiftedOwnersAreSavedAsThePodSeesThem(t *testing.T) {
	testns.NeedIDs(t)
	data := newData(t)
	check(t, os.Chown(filepath.Join(data, claim), 60000, 60000))
	check(t, os.Chown(filepath.Join(data, claim, "table"), 60999, 60033))
	shifted := map[string]idblock.Block{"/var/" + claim: {UID: 60000, GID: 60000, Size: 65536}}
	_, s := save(t, data, func(p *snapshotpack.Packer) error { return p.Volumes(shifted, time.Now()) })
	if want := (snapshot.Owner{999, "/var/" + claim + "/table"}); s.UID != want || s.GID.ID != 33 {
		t.Errorf("the highest owners are %v and %v", s.UID, s.GID)
	}
}

func TestVolumesThatChangedAreNamed(t *testing.T) {
	_, s := save(t, newData(t), func(p *snapshotpack.Packer) error { return p.Volumes(nil, time.Now().Add(-time.Hour)) })
	for _, volume := range []string{"/var/" + claim, "/var/lib/kelp/root/data", "/var/lib/app"} {
		if !strings.Contains(strings.Join(s.Warnings, "\n"), volume+" changed") {
			t.Errorf("%s is not in %q", volume, s.Warnings)
		}
	}
}

func TestClaimsAreEmptyWithoutVolumes(t *testing.T) {
	file, _ := save(t, newData(t), (*snapshotpack.Packer).EmptyClaims)
	restored := t.TempDir()
	check(t, extract(file, restored, false))
	if got := describe(t, filepath.Join(restored, claim)); len(got) != 1 || !strings.Contains(got[0], "drwxrwxrwx") {
		t.Errorf("the claim has %q", got)
	}
}

func TestEveryTruncationAndFlippedBitIsRefused(t *testing.T) {
	file, _ := save(t, newData(t), allVolumes)
	decompress := func(file []byte) []byte {
		plain, _ := zstd.DecodeTo(nil, file)
		return plain
	}
	random := rand.New(rand.NewPCG(1, 2))
	for i := range file {
		if _, err := snapshot.Verify(bytes.NewReader(file[:i])); err == nil {
			t.Fatalf("the first %d of %d bytes pass", i, len(file))
		}
		damaged := slices.Clone(file)
		damaged[i] ^= 1 << random.IntN(8)
		// A few bits, such as the window's size, change nothing.
		if _, err := snapshot.Verify(bytes.NewReader(damaged)); err == nil && !bytes.Equal(decompress(damaged), decompress(file)) {
			t.Fatalf("a flipped bit in byte %d passes", i)
		}
	}
}

func TestEntriesThatHaveNoPlaceAreRefused(t *testing.T) {
	const dir = "var/" + claim
	file := func(name string) tar.Header { return tar.Header{Typeflag: tar.TypeReg, Name: name} }
	link := func(kind byte, name, target string) tar.Header {
		return tar.Header{Typeflag: kind, Name: name, Linkname: target}
	}
	sound, _ := save(t, newData(t), allVolumes)
	for name, c := range map[string]struct {
		entries []tar.Header
		want    string
	}{
		"parent":            {[]tar.Header{file("../escape")}, "may lead out"},
		"parent inside":     {[]tar.Header{file(dir + "/../../../../../escape")}, "may lead out"},
		"absolute":          {[]tar.Header{file("/var/escape")}, "may lead out"},
		"through a link":    {[]tar.Header{link(tar.TypeSymlink, dir+"/out", "/tmp"), file(dir + "/out/escape")}, "may lead out"},
		"over a link":       {[]tar.Header{link(tar.TypeSymlink, dir+"/out", "/tmp/x"), file(dir + "/out")}, "comes twice"},
		"link as a passage": {[]tar.Header{link(tar.TypeSymlink, "var/lib", "/tmp")}, "no place"},
		"hard link out":     {[]tar.Header{link(tar.TypeLink, dir+"/out", "../cluster.json")}, "leads out"},
		"hard link to key":  {[]tar.Header{link(tar.TypeLink, dir+"/out", "keys/ca.key")}, "leads out"},
		"the node's own":    {[]tar.Header{file("var/lib/kelp/pki/admin.pem")}, "no place"},
		"the record":        {[]tar.Header{file("cluster.json")}, "no place"},
		"device":            {[]tar.Header{{Typeflag: tar.TypeBlock, Name: dir + "/disk", Devmajor: 8}}, "is a device"},
		"image's file":      {[]tar.Header{file("images/other")}, "no place"},
		"image as a link":   {[]tar.Header{link(tar.TypeSymlink, "images/index.json", "/tmp")}, "not a file"},
		"sparse size":       {[]tar.Header{{Typeflag: tar.TypeReg, Name: dir + "/x", PAXRecords: map[string]string{snapshot.SparseRecord: "big"}}}, "size"},
		"owner":             {[]tar.Header{{Typeflag: tar.TypeReg, Name: dir + "/x", Uid: 1<<32 + 5}}, "owner"},
		"long path":         {[]tar.Header{file(dir + strings.Repeat("/x", snapshot.MaxPath))}, "more than"},
	} {
		t.Run(name, func(t *testing.T) {
			bad := rewrite(t, sound, func(out *tar.Writer, h *tar.Header, content []byte) []byte {
				for i := 0; h.Name == snapshot.ReportEntry && i < len(c.entries); i++ {
					check(t, out.WriteHeader(&c.entries[i]))
				}
				return content
			})
			if _, err := snapshot.Verify(bytes.NewReader(bad)); err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("got %v, want %q", err, c.want)
			}
		})
	}
	for entry, c := range map[string]struct{ content, want string }{
		snapshot.ManifestEntry: {`{"format": 3, "node": []}`, "newer kelp"},
		snapshot.ObjectsEntry:  {"", "lacks etcd.db"},
		snapshot.ReportEntry:   {"", "lacks report.json"},
		"keys/ca.key":          {strings.Repeat("x", snapshot.MaxKey+1), "larger than"},
	} {
		bad := rewrite(t, sound, func(_ *tar.Writer, h *tar.Header, content []byte) []byte {
			if h.Name == entry {
				return []byte(c.content)
			}
			return content
		})
		if _, err := snapshot.Verify(bytes.NewReader(bad)); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %q", entry, err, c.want)
		}
	}
}

// rewrite packs a snapshot anew, with the content that edit gives each entry. A
// file that it empties is left out.
func rewrite(t *testing.T, file []byte, edit func(*tar.Writer, *tar.Header, []byte) []byte) []byte {
	plain, err := zstd.DecodeTo(nil, file)
	check(t, err)
	var edited bytes.Buffer
	in, out := tar.NewReader(bytes.NewReader(plain)), tar.NewWriter(&edited)
	for h, err := in.Next(); err != io.EOF; h, err = in.Next() {
		check(t, err)
		content, err := io.ReadAll(in)
		check(t, err)
		if content = edit(out, h, content); len(content) > 0 || h.Typeflag != tar.TypeReg {
			h.Size = int64(len(content))
			check(t, out.WriteHeader(h))
			_, err = out.Write(content)
			check(t, err)
		}
	}
	check(t, out.Close())
	return zstd.EncodeTo(nil, edited.Bytes())
}

// Whatever a node sends, it is refused or makes a snapshot that reads back.
func FuzzWrite(f *testing.F) {
	file, _ := save(f, newData(f), allVolumes)
	plain, err := zstd.DecodeTo(nil, file)
	check(f, err)
	f.Add(plain[bytes.Index(plain, []byte("keys/"))/512*512:])
	m := manifest(f)
	f.Fuzz(func(t *testing.T, fromNode []byte) {
		var file bytes.Buffer
		if _, err := snapshot.Write(&file, m, bytes.NewReader(fromNode), nil); err == nil {
			_, err = snapshot.Verify(&file)
			check(t, err)
		}
	})
}
