package etcdcheck

import (
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/storage/wal"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// run starts an etcd on dir, adds keys, and returns how many it then has.
func run(t *testing.T, dir string, keys int) int64 {
	t.Helper()
	c := embed.NewConfig()
	c.Dir, c.LogLevel, c.UnsafeNoFsync = dir, "panic", true
	c.TickMs, c.ElectionMs, c.SnapshotCount = 10, 50, 40
	c.ListenClientUrls = []url.URL{{Scheme: "unix", Path: "clients"}}
	c.ListenPeerUrls = []url.URL{{Scheme: "unix", Path: "peers"}}
	etcd, err := embed.StartEtcd(c)
	check(t, err)
	defer etcd.Close()
	<-etcd.Server.ReadyNotify()
	for range keys {
		_, err := etcd.Server.Put(t.Context(), &etcdserverpb.PutRequest{Key: fmt.Append(nil, "key", etcd.Server.KV().Rev()), Value: []byte(strings.Repeat("x", 2000))})
		check(t, err)
	}
	all, err := etcd.Server.Range(t.Context(), &etcdserverpb.RangeRequest{Key: []byte("k"), RangeEnd: []byte("l"), CountOnly: true})
	check(t, err)
	return all.Count
}

// smallFiles makes a log of a few dozen entries span several files.
func smallFiles(t *testing.T) {
	t.Chdir(t.TempDir()) // A socket's path must be short.
	usual := wal.SegmentSizeBytes
	wal.SegmentSizeBytes = 64 << 10
	t.Cleanup(func() { wal.SegmentSizeBytes = usual })
}

func TestEveryDamageIsNamedOrLosesNothing(t *testing.T) {
	smallFiles(t)
	for _, keys := range []int{5, 100} {
		sound := fmt.Sprint("sound", keys)
		run(t, sound, keys)
		check(t, Member(sound, true))
		refused, passed := 0, 0
		check(t, fs.WalkDir(os.DirFS(sound), ".", func(name string, entry fs.DirEntry, err error) error {
			check(t, err)
			info, err := entry.Info()
			check(t, err)
			sizes := []int64{-1} // It is removed.
			if !entry.IsDir() {
				sizes = append(sizes, 0, 10, 8192, info.Size()/2, info.Size()-1)
			}
			for _, size := range sizes {
				path := filepath.Join("copy", name)
				check(t, errors.Join(os.RemoveAll("copy"), os.CopyFS("copy", os.DirFS(sound))))
				if size < 0 {
					check(t, os.RemoveAll(path))
				} else {
					check(t, os.Truncate(path, min(size, info.Size())))
				}
				err := Member("copy", true)
				damage, _ := errors.AsType[*Damage](err)
				switch {
				case err == nil:
					passed++
					if got := run(t, "copy", 1); got != int64(keys+1) {
						t.Errorf("%s at %d bytes passes, and has %d of %d keys", name, size, got, keys+1)
					}
					check(t, Member("copy", true))
				case damage == nil, damage.Path != path && (size >= 0 || damage.Path != filepath.Dir(path)):
					t.Errorf("%s at %d bytes: %v", name, size, err)
				default:
					refused++
				}
			}
			return nil
		}))
		if refused == 0 || passed == 0 {
			t.Errorf("%d were refused and %d passed", refused, passed)
		}
	}
}

func TestALogOfLargerFilesGoesOn(t *testing.T) {
	smallFiles(t)
	wal.SegmentSizeBytes *= 8
	run(t, "data", 100)
	wal.SegmentSizeBytes /= 8
	if log, err := readLog("data/member/wal"); err != nil || log.sealed {
		t.Fatalf("a file with room left reads as %+v, %v", log, err)
	}
	for _, want := range []int64{150, 200} {
		check(t, Member("data", true))
		if got := run(t, "data", 50); got != want {
			t.Fatalf("%d of %d keys are left", got, want)
		}
	}
	check(t, Member("data", true))
}

func TestOlderFilesAreRefused(t *testing.T) {
	smallFiles(t)
	run(t, "new", 5)
	check(t, os.CopyFS("old", os.DirFS("new")))
	run(t, "new", 100)
	for _, part := range []string{"member/wal", "member/snap"} {
		check(t, errors.Join(os.RemoveAll("copy"), os.CopyFS("copy", os.DirFS("new"))))
		check(t, errors.Join(os.RemoveAll("copy/"+part), os.CopyFS("copy/"+part, os.DirFS("old/"+part))))
		if err := Member("copy", true); err == nil || !strings.Contains(err.Error(), part) {
			t.Errorf("with an older %s: %v", part, err)
		}
	}
}

func TestATornWriteIsLeftToEtcd(t *testing.T) {
	smallFiles(t)
	run(t, "data", 5)
	tail := "data/member/wal/" + fmt.Sprintf(logName, 0, 0)
	content, err := os.ReadFile(tail)
	check(t, err)
	// Of a record of 4 KiB, only the length has reached the disk.
	end := (len(strings.TrimRight(string(content), "\x00")) + 7) / 8 * 8
	content[end+1] = 0x10
	check(t, os.WriteFile(tail, content, 0o600))
	for range 2 {
		check(t, Member("data", true))
		if got := run(t, "data", 0); got != 5 {
			t.Fatalf("%d keys are left", got)
		}
	}
	if _, err := os.Stat(tail + ".broken"); err != nil {
		t.Errorf("etcd found no torn write: %v", err)
	}
}

// etcd cuts its log after the last record as it starts, and may be killed just then.
func TestACutBetweenRecordsPassesOnlyAfterTheLast(t *testing.T) {
	smallFiles(t)
	tail := "data/member/wal/" + fmt.Sprintf(logName, 0, 0)
	end := func() int64 {
		content, err := os.ReadFile(tail)
		check(t, err)
		return int64(len(strings.TrimRight(string(content), "\x00"))+7) / 8 * 8
	}
	run(t, "data", 5)
	first := end()
	check(t, errors.Join(os.Truncate(tail, first), Member("data", true)))
	if got := run(t, "data", 5); got != 10 {
		t.Errorf("%d keys are left", got)
	}
	check(t, os.Truncate(tail, first))
	if err := Member("data", true); err == nil || !strings.Contains(err.Error(), tail) {
		t.Errorf("with records cut off: %v", err)
	}
}

func TestOnlyAnEtcdThatNeverServedMayBeAbsent(t *testing.T) {
	smallFiles(t)
	check(t, Member("data", false))
	run(t, "data", 1)
	check(t, os.RemoveAll("data/member/wal"))
	if err := Member("data", false); err == nil {
		t.Error("a database with writes and no log passes")
	}
}
