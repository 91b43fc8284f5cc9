package podusers

import (
	"errors"
	"os"
	"strings"
	"syscall"
	"testing"

	"kelp/internal/contract/idblock"
	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/sparefile"
	"kelp/test/testns"
)

func TestClaimPassesFromPodToPod(t *testing.T) {
	testns.NeedIDs(t)
	root, c := t.TempDir(), &claims{records: t.TempDir(), users: t.TempDir()}
	if err := os.Chown(root, 999, 999); err != nil {
		t.Fatal(err)
	}
	running := map[string]bool{}
	use := func(name string, first uint32, wantOwner uint32, wantError string) {
		t.Helper()
		p := &pod{name: name, sandbox: name}
		if first > 0 {
			p.block = idblock.Block{UID: first, GID: first, Size: 2048}
		}
		running[name] = true
		err := c.use(root, p, func(sandbox string) bool { return running[sandbox] })
		var st syscall.Stat_t
		if bad := syscall.Stat(root, &st); bad != nil || st.Uid != wantOwner || st.Gid != wantOwner {
			t.Fatalf("%s: the claim belongs to %d:%d, want %d; %v", name, st.Uid, st.Gid, wantOwner, err)
		}
		if (err == nil) != (wantError == "") || err != nil && !strings.Contains(err.Error(), wantError) {
			t.Fatalf("%s: got %v, want %q", name, err, wantError)
		}
	}
	use("plain", 0, 999, "")
	use("plain too", 0, 999, "")
	use("a", 10000, 999, "in use by pod plain")
	clear(running)
	use("a", 10000, 10999, "")
	use("a", 10000, 10999, "")
	use("b", 20000, 10999, "in use by pod a")
	delete(running, "b")
	use("a too", 10000, 10999, "")
	use("plain", 0, 10999, "in use by pod a")

	// The node restarts, and the kubelet applies fsGroup before the next pod.
	c = &claims{records: c.records, users: t.TempDir()}
	if err := os.Chown(root, -1, 999); err != nil {
		t.Fatal(err)
	}
	use("b", 20000, 20999, "")
	clear(running)
	use("plain", 0, 999, "")

	clear(running)
	if err := os.Chown(root, 10001, 10001); err != nil {
		t.Fatal(err)
	}
	use("a", 10000, 10001, "beyond the pod's 2048 IDs")
	use("plain", 0, 10001, "")
}

func TestVolumesInsideEachOtherAreOneClaim(t *testing.T) {
	testns.NeedIDs(t)
	top, c := t.TempDir(), &claims{records: t.TempDir(), users: t.TempDir()}
	x, y := top+"/x", top+"/y"
	if err := errors.Join(os.Mkdir(x, 0o700), os.Mkdir(y, 0o700)); err != nil {
		t.Fatal(err)
	}
	running := map[string]bool{}
	use := func(name string, first uint32, root string, allowed bool, want [3]uint32) {
		t.Helper()
		running[name] = true
		p := &pod{name: name, sandbox: name, block: idblock.Block{UID: first, GID: first, Size: min(first, 2048)}}
		err := c.use(root, p, func(sandbox string) bool { return running[sandbox] })
		var got [3]uint32
		for i, path := range []string{top, x, y} {
			var st syscall.Stat_t
			if err := syscall.Stat(path, &st); err != nil {
				t.Fatal(err)
			}
			got[i] = st.Uid
		}
		if (err == nil) != allowed || got != want {
			t.Fatalf("%s on %s: %v; the owners are %v, want %v", name, root, err, got, want)
		}
	}
	use("a", 10000, x, true, [3]uint32{0, 10000, 0})
	use("b", 20000, y, true, [3]uint32{0, 10000, 20000})
	use("a", 10000, top, false, [3]uint32{0, 10000, 20000})
	delete(running, "b")
	use("a", 10000, top, true, [3]uint32{10000, 10000, 10000})
	use("a", 10000, y, true, [3]uint32{10000, 10000, 10000})
	use("plain", 0, y, false, [3]uint32{10000, 10000, 10000})
	delete(running, "a")
	use("plain", 0, y, true, [3]uint32{})
}

func TestAWriteThatWasCutShortIsNoRecord(t *testing.T) {
	c := &claims{records: t.TempDir()}
	kept, deleted := t.TempDir(), t.TempDir()+"/deleted"
	if err := errors.Join(
		sparefile.Write(c.records+"/other-kept", holding{Path: kept}),
		sparefile.Write(c.records+"/other-deleted", holding{Path: deleted}),
		os.WriteFile(c.records+"/.other-kept.ABCDEFGH", nil, 0o600),
	); err != nil {
		t.Fatal(err)
	}
	c.forgetDeleted()
	if all, err := holdings(c.records, anyFamily); err != nil || len(all) != 1 || all[c.records+"/other-kept"].Path != kept {
		t.Errorf("got %v, %v", all, err)
	}
}

func TestTheUsersOfADeletedVolumeAreForgotten(t *testing.T) {
	c := &claims{records: t.TempDir(), users: t.TempDir()}
	deleted, away, kept := nodefs.Volumes+"/pvc-deleted", t.TempDir()+"/away", t.TempDir()
	p, running := &pod{name: "p", sandbox: "s"}, func(string) bool { return true }
	if err := errors.Join(c.use(deleted, p, running), c.use(away, p, running), sparefile.Write(c.users+"/"+hash(kept)+"-s", holding{Path: kept})); err != nil {
		t.Fatal(err)
	}
	c.forgetUsers()
	all, err := holdings(c.users, anyFamily)
	left := map[string]bool{}
	for _, user := range all {
		left[user.Path] = true
	}
	// A hostPath may only have been moved aside.
	if err != nil || left[deleted] || !left[away] || !left[kept] {
		t.Errorf("got %v, %v", left, err)
	}
}
