package owners

import (
	"encoding/binary"
	"fmt"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/idblock"
	"kelp/test/testns"
)

var small = idblock.Block{UID: 20000, GID: 30000, Size: 2048}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func rootDir(t *testing.T) string {
	testns.NeedIDs(t)
	return t.TempDir()
}

func owner(t *testing.T, path string) string {
	var st unix.Stat_t
	check(t, unix.Lstat(path, &st))
	return fmt.Sprintf("%d:%d %o", st.Uid, st.Gid, st.Mode)
}

func attribute(path, name string) []byte {
	value, _ := sized(func(buf []byte) (int, error) { return unix.Lgetxattr(path, name, buf) })
	return value
}

// describe returns all that a shift may touch, by path.
func describe(t *testing.T, dir string) map[string]string {
	all := map[string]string{}
	check(t, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
		all[path] = fmt.Sprintf("%v %x %x", owner(t, path), attribute(path, capabilityAttribute), attribute(path, "system.posix_acl_access"))
		return err
	}))
	return all
}

func words(values ...uint32) (data []byte) {
	for _, v := range values {
		data = binary.LittleEndian.AppendUint32(data, v)
	}
	return data
}

// acl lets one more user read a file.
func acl(uid uint32) []byte {
	const none = 1<<32 - 1
	return words(2, 6<<16|1, none, 4<<16|2, uid, 4<<16|4, none, 4<<16|0x10, none, 0x20, none)
}

func TestShiftIsRepeatableAndUnshiftUndoesIt(t *testing.T) {
	for seed := range uint64(10) {
		random := rand.New(rand.NewPCG(seed, 0))
		id := func() int { return []int{0, 33, 2046, idblock.Nobody}[random.IntN(4)] }
		dirs, last := []string{rootDir(t)}, ""
		for i := range 60 {
			path := fmt.Sprint(dirs[random.IntN(len(dirs))], "/", i)
			switch kind := random.IntN(5); {
			case kind == 0:
				check(t, os.Mkdir(path, 0o700))
				check(t, os.Chown(path, id(), id()))
				dirs = append(dirs, path)
			case kind == 1 && last != "":
				check(t, os.Link(last, path))
			case kind == 2:
				check(t, os.Symlink("nowhere", path))
				check(t, os.Lchown(path, id(), id()))
			default:
				check(t, os.WriteFile(path, nil, 0o600))
				check(t, os.Chown(path, id(), id()))
				check(t, unix.Setxattr(path, "system.posix_acl_access", acl(uint32(id())), 0))
				check(t, unix.Chmod(path, random.Uint32N(0o10000)))
				check(t, unix.Setxattr(path, capabilityAttribute, words(2<<24, 1<<unix.CAP_NET_RAW, 0, 0, 0), 0))
				last = path
			}
		}
		top := dirs[0]
		plain := describe(t, top)
		check(t, Check(top, small))
		// An earlier shift was cut short.
		check(t, Shift(dirs[len(dirs)-1], small))
		check(t, Shift(top, small))
		for path := range plain {
			var st unix.Stat_t
			if check(t, unix.Lstat(path, &st)); st.Uid-small.UID >= small.Size || st.Gid-small.GID >= small.Size {
				t.Fatalf("seed %d: %s is %s", seed, path, owner(t, path))
			}
		}
		check(t, Unshift(top, small))
		if back := describe(t, top); !maps.Equal(back, plain) {
			t.Fatalf("seed %d: was\n%v\nand is\n%v", seed, plain, back)
		}
	}
}

func TestShiftMovesNobodyAndTheUsersOfAnACL(t *testing.T) {
	path := rootDir(t) + "/file"
	check(t, os.WriteFile(path, nil, 0o600))
	check(t, os.Chown(path, idblock.Nobody, 5))
	check(t, unix.Setxattr(path, "system.posix_acl_access", acl(33), 0))
	check(t, Shift(path, small))
	if got, list := owner(t, path), attribute(path, "system.posix_acl_access"); got != "22047:30005 100640" || string(list) != string(acl(20033)) {
		t.Errorf("got %s with the list %v", got, list)
	}
}

func TestShiftStopsAtLinksAndMounts(t *testing.T) {
	volume, outside := rootDir(t), rootDir(t)
	check(t, os.MkdirAll(outside+"/a/b", 0o700))
	check(t, os.Symlink(outside, volume+"/link"))
	check(t, os.Mkdir(volume+"/mount", 0o700))
	before := describe(t, outside)

	runtime.LockOSThread() // The thread and its mounts end with the test.
	check(t, unix.Unshare(unix.CLONE_NEWNS))
	check(t, unix.Mount("", "/", "", unix.MS_PRIVATE|unix.MS_REC, ""))
	check(t, unix.Mount(outside, volume+"/mount", "", unix.MS_BIND, ""))
	defer func() { check(t, unix.Unmount(volume+"/mount", 0)) }()

	check(t, Shift(volume, small))
	for _, rel := range []string{"link/a/b", "mount/a", "../" + filepath.Base(outside)} {
		if err := ShiftSubPath(volume, rel, small); err == nil {
			t.Errorf("shifted the subPath %s", rel)
		}
	}
	if after := describe(t, outside); !maps.Equal(before, after) || !Shifted(volume, small) {
		t.Errorf("outside was %v and is %v; the volume is %s", before, after, owner(t, volume))
	}
}

func TestCheckNamesAnOwnerThatThePodLacks(t *testing.T) {
	dir := rootDir(t)
	check(t, os.Mkdir(dir+"/data", 0o700))
	check(t, os.Chown(dir+"/data", 20001, 0))
	if err := Check(dir, small); err == nil || !strings.Contains(err.Error(), dir+"/data: it belongs to 20001:0") {
		t.Error(err)
	}
}
