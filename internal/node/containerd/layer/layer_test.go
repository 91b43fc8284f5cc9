package layer

import (
	"archive/tar"
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"kelp/test/testns"
)

func TestMain(m *testing.M) {
	testns.Enter()
	m.Run()
}

func attribute(name, value string) map[string]string {
	return map[string]string{"SCHILY.xattr." + name: value}
}

// unpackEntries returns the folder with the entries, each a regular file unless it has a type.
func unpackEntries(t *testing.T, entries ...tar.Header) (root, changes string) {
	t.Helper()
	var data bytes.Buffer
	w := tar.NewWriter(&data)
	for _, h := range entries {
		if err := w.WriteHeader(&h); err != nil {
			t.Fatal(err)
		}
	}
	if err := w.Close(); err != nil {
		t.Fatal(err)
	}
	root = t.TempDir()
	changes, err := Applier{}.unpack(t.Context(), root, &data)
	if err != nil {
		t.Fatal(err)
	}
	return root, changes
}

func TestEachOddEntryLeavesTheRestOfItsLayer(t *testing.T) {
	const absent = 0
	for name, c := range map[string]struct {
		entries []tar.Header
		kind    uint32
		note    change
	}{
		"an attribute for the host's root":   {[]tar.Header{{Name: "f", PAXRecords: attribute("security.ima", "\x03abc")}}, unix.S_IFREG, noAttribute},
		"an attribute of macOS":              {[]tar.Header{{Name: "f", PAXRecords: attribute("com.apple.provenance", "x")}}, unix.S_IFREG, noAttribute},
		"an attribute that is too large":     {[]tar.Header{{Name: "f", PAXRecords: attribute("user.big", strings.Repeat("x", 70000))}}, unix.S_IFREG, noAttribute},
		"a malformed ACL":                    {[]tar.Header{{Name: "f", PAXRecords: attribute("system.posix_acl_access", "x")}}, unix.S_IFREG, noAttribute},
		"an SELinux label":                   {[]tar.Header{{Name: "f", PAXRecords: attribute("security.selinux", "x")}}, unix.S_IFREG, ""},
		"a contiguous file":                  {[]tar.Header{{Name: "f", Typeflag: tar.TypeCont}}, unix.S_IFREG, ""},
		"a folder of an incremental archive": {[]tar.Header{{Name: "f", Typeflag: 'D', Mode: 0o755}}, unix.S_IFDIR, ""},
		"a volume label":                     {[]tar.Header{{Name: "f", Typeflag: 'V'}}, absent, ""},
		"a link with no target":              {[]tar.Header{{Name: "f", Typeflag: tar.TypeSymlink}}, absent, leftOut},
		"a device in /dev":                   {[]tar.Header{{Name: "./dev/null", Typeflag: tar.TypeChar, Devmajor: 1, Devminor: 3}}, absent, ""},
		"a hard link to a device":            {[]tar.Header{{Name: "d", Typeflag: tar.TypeBlock, Devmajor: 8}, {Name: "f", Typeflag: tar.TypeLink, Linkname: "d"}}, absent, leftOut},
		"a hard link to a dangling link":     {[]tar.Header{{Name: "l", Typeflag: tar.TypeSymlink, Linkname: "/none"}, {Name: "f", Typeflag: tar.TypeLink, Linkname: "./l"}}, unix.S_IFLNK, ""},
		"a whiteout in the form of a device": {[]tar.Header{{Name: "g"}, {Name: ".wh.g", Typeflag: tar.TypeChar}}, absent, ""},
	} {
		root, changes := unpackEntries(t, append(c.entries, tar.Header{Name: "after"})...)
		var st unix.Stat_t
		_ = unix.Lstat(filepath.Join(root, "f"), &st) // An absent file leaves the mode 0.
		if _, err := os.Stat(filepath.Join(root, "after")); err != nil || st.Mode&unix.S_IFMT != c.kind {
			t.Errorf("%s: f has the mode %o, and the next entry gives %v", name, st.Mode, err)
		}
		if !strings.Contains(changes, string(c.note)) || (c.note == "") != (changes == "") {
			t.Errorf("%s: the note is %q, want %q", name, changes, c.note)
		}
	}
}

func TestOwnersBeyondTheNodesIDsBecomeNobody(t *testing.T) {
	testns.NeedIDs(t)
	root, changes := unpackEntries(t,
		tar.Header{Name: "both", Uid: 700000000, Gid: 400000000, Mode: 0o6755},
		tar.Header{Name: "group", Uid: 1000, Gid: 1 << 33, Mode: 0o6755},
		tar.Header{Name: "neither", Uid: 65536, Gid: 5, Mode: 0o2755})
	for name, want := range map[string][3]uint32{"both": {65534, 65534, 0o755}, "group": {1000, 65534, 0o4755}, "neither": {65536, 5, 0o2755}} {
		var st unix.Stat_t
		if err := unix.Lstat(filepath.Join(root, name), &st); err != nil || [3]uint32{st.Uid, st.Gid, st.Mode & 0o7777} != want {
			t.Errorf("%s: %d:%d %o, %v", name, st.Uid, st.Gid, st.Mode, err)
		}
	}
	if want := `files ` + string(newOwner) + ` (2, the first "both")`; changes != want {
		t.Errorf("got %q, want %q", changes, want)
	}
}

func TestAttributesThatCanBeSetAreKept(t *testing.T) {
	// Version 2, effective, with CAP_NET_BIND_SERVICE permitted.
	const capability = "\x01\x00\x00\x02\x00\x04\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
	root, changes := unpackEntries(t,
		tar.Header{Name: "real", Typeflag: tar.TypeDir, Mode: 0o755, PAXRecords: attribute("user.overlay.opaque", "y")},
		tar.Header{Name: "link", Typeflag: tar.TypeSymlink, Linkname: "/real"},
		tar.Header{Name: "link/server", Mode: 0o755, PAXRecords: attribute("security.capability", capability)})
	value := make([]byte, 64)
	if n, err := unix.Getxattr(filepath.Join(root, "real/server"), "security.capability", value); err != nil || string(value[:n]) != capability || changes != "" {
		t.Errorf("the capability is %q, %v, with the note %q", value, err, changes)
	}
	if _, err := unix.Getxattr(filepath.Join(root, "real"), "user.overlay.opaque", value); err == nil {
		t.Error("a layer has set an attribute of overlayfs")
	}
}
