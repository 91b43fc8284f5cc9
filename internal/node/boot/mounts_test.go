package boot

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/contract/plan"
	"kelp/internal/sys/mount"
	"kelp/test/testns"
)

func TestMain(m *testing.M) {
	testns.Enter()
	m.Run()
}

func check(t *testing.T, errs ...error) {
	if t.Helper(); errors.Join(errs...) != nil {
		t.Fatal(errors.Join(errs...))
	}
}

func put(t *testing.T, path, text string) {
	t.Helper()
	check(t, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644))
}

func read(path string) string {
	text, _ := os.ReadFile(path)
	return string(text)
}

func TestWhereAMountMayGo(t *testing.T) {
	type paths = map[string]string
	const throughLink = "its path in the node goes through a link: the node needs "
	for _, c := range []struct {
		name, mounts string
		// links are what pods left in the last run.
		links paths
		// want gives the index of the mount that each path shows.
		want    paths
		refusal string
	}{
		{name: "to a new folder", mounts: "/a/b", want: paths{"/a/b": "0"}},
		{name: "into one that comes later", mounts: "/a/b /a", want: paths{"/a/b": "0", "/a": "1"}},
		{name: "onto an earlier one", mounts: "/a /a", want: paths{"/a": "1"}},
		{name: "through a harmless link", mounts: "/a/b", links: paths{"/a": "/c"}, want: paths{"/c/b": "0"}},
		{name: "through a link that climbs above the root", mounts: "/a", links: paths{"/a": "../../c"}, want: paths{"/c": "0"}},
		{name: "through a link into a claim", mounts: "/a/b", links: paths{"/a": nodefs.Volumes + "/pvc-1"}, refusal: throughLink + nodefs.Volumes + "/pvc-1/b"},
		{name: "onto a link to a pod's folder", mounts: "/a", links: paths{"/a": "var/lib/kubelet/pods/1"}, refusal: throughLink + "/var/lib/kubelet/pods/1"},
		{name: "onto a link to the root", mounts: "/a", links: paths{"/a": "/"}, refusal: throughLink + "/"},
		{name: "through two links", mounts: "/a", links: paths{"/a": "c", "/c": "/etc"}, refusal: throughLink + "/etc"},
		{name: "through a link in another mount", mounts: "/a/b /a", links: paths{nodefs.StagedMount(1) + "/b": "/var/lib/etcd"}, refusal: throughLink + "/var/lib/etcd"},
		{name: "through a loop", mounts: "/a", links: paths{"/a": "a"}, refusal: "too many levels"},
	} {
		t.Run(c.name, func(t *testing.T) {
			testns.EmptyRoot(t)
			var mounts []config.Mount
			for i, path := range strings.Fields(c.mounts) {
				put(t, nodefs.StagedMount(i)+"/index", strconv.Itoa(i))
				mounts = append(mounts, config.Mount{Host: "/home", Node: path, ReadOnly: i > 0})
			}
			for link, target := range c.links {
				check(t, os.Symlink(target, link))
			}
			placed, err := placeMounts(mounts)
			if (err == nil) != (c.refusal == "") || err != nil && !strings.Contains(err.Error(), c.refusal) {
				t.Fatalf("got %v, want the refusal %q", err, c.refusal)
			}
			for path, index := range c.want {
				writable, listed := placed[path]
				if got := read(path + "/index"); got != index || !listed || writable != (index == "0") {
					t.Errorf("%s shows the mount %q, want %s; the mounts are %v", path, got, index, placed)
				}
			}
		})
	}
}

func TestWhichLaterMountsOfTheHostsAreWithdrawn(t *testing.T) {
	// The test's /host stands for the host's files, which a real node cannot see.
	const home, stateDir, library, late = "/host/ann", "/host/ann/.local/kelp", "/host/ann/src/lib", "/work/late"
	bind := func(source string) func() error { return func() error { return mount.Bind(source, late) } }
	bindReadOnly := func(source string) func() error { return func() error { return mount.BindReadOnly(source, late) } }
	for _, c := range []struct {
		name      string
		mount     func() error
		asked     bool
		withdrawn bool
	}{
		{"a new disk", func() error { return mount.New("tmpfs", late, 0, "") }, false, false},
		{"a new disk with the same paths", func() error {
			return errors.Join(mount.New("tmpfs", late, 0, ""), os.MkdirAll(late+stateDir, 0o755))
		}, false, false},
		{"a harmless folder", bind(home + "/.local/kelp-notes"), false, false},
		{"the node's own data, which lies in the state", bind(nodefs.Volumes), false, false},

		{"the state", bind(stateDir), false, true},
		{"the state, read-only", bindReadOnly(stateDir), false, true},
		{"a folder above the state", bind(home + "/.local"), false, true},
		{"a part of the state", bind(stateDir + "/keys"), false, true},
		{"a file of the state", bind(stateDir + "/keys/file"), false, true},
		{"a folder above the state, with its mask", func() error {
			return errors.Join(mount.Bind(home+"/.local", late), mount.New("tmpfs", late+"/kelp", unix.MS_RDONLY, ""))
		}, false, false},
		{"a hidden folder that the user asked for", bind(stateDir), true, false},
		{"a part of one that the user asked for", bind(stateDir + "/keys"), true, false},

		{"a read-only folder, writable", bind(library), false, true},
		{"a folder above it, writable", bind(home + "/src"), false, true},
		{"a folder above it, read-only", bindReadOnly(home + "/src"), false, false},
		{"a folder above it, with its guard", func() error {
			return errors.Join(mount.Bind(home+"/src", late), mount.BindReadOnly(late+"/lib", late+"/lib"))
		}, false, false},

		{"cgroups", func() error { return mount.New("cgroup2", late, 0, "") }, false, true},
		{"cgroups, read-only", func() error { return mount.New("cgroup2", late, unix.MS_RDONLY, "") }, false, false},
	} {
		t.Run(c.name, func(t *testing.T) {
			testns.EmptyRoot(t)
			for _, dir := range []string{stateDir + "/keys", stateDir + "/data/lib/kelp/volumes", home + "/.local/kelp-notes", library, "/host/work"} {
				put(t, dir+"/file", "text")
			}
			check(t, mount.Bind(stateDir+"/data", nodefs.Var), mount.Bind("/host/work", "/work"), mount.Bind(home, "/elsewhere"))
			table, err := mount.ReadTable()
			hidden, hiddenErr := table.Locate(stateDir)
			readOnly, readOnlyErr := table.Locate(library)
			check(t, err, hiddenErr, readOnlyErr, c.mount())
			placed := map[string]bool{"/work": true}
			if c.asked {
				placed[late] = true
			}

			check(t, withdrawExposing(placed, []string{"/work"}, plan.Guarded{Hidden: []mount.Origin{hidden}, ReadOnly: []mount.Origin{readOnly}}))
			left, err := mount.Below(late)
			if check(t, err); (len(left) == 0) != c.withdrawn {
				t.Errorf("what is left of it: %q", left)
			}
			if read("/work/file") == "" || read("/elsewhere/src/lib/file") == "" {
				t.Error("another mount is gone")
			}
		})
	}
}

func TestInitFollowsNoLinkThatAPodLeftInItsWay(t *testing.T) {
	for name, c := range map[string]struct {
		ensure func() error
		link   string
		want   os.FileMode
	}{
		"for a folder":       {func() error { return ensureDir("/etc/name") }, "/etc/name", os.ModeDir},
		"for a file":         {func() error { return ensureFile("/etc/name") }, "/etc/name", 0},
		"above a file":       {func() error { return ensureFile("/etc/name") }, "/etc", 0},
		"for a link of ours": {func() error { return ensureLink("/etc/name", "/right") }, "/etc/name", os.ModeSymlink},
	} {
		t.Run(name, func(t *testing.T) {
			testns.EmptyRoot(t)
			check(t, os.Mkdir("/decoy", 0o755), os.MkdirAll(filepath.Dir(c.link), 0o755), os.Symlink("/decoy", c.link))
			// The second call must leave the work of the first alone.
			check(t, c.ensure(), c.ensure())
			info, err := os.Lstat("/etc/name")
			check(t, err)
			inDecoy, _ := os.ReadDir("/decoy")
			if target, _ := os.Readlink(c.link); info.Mode().Type() != c.want || target == "/decoy" || len(inDecoy) > 0 {
				t.Errorf("it is %v, the link leads to %q, and the decoy holds %v", info.Mode(), target, inDecoy)
			}
			if aside, _ := filepath.Glob(c.link + ".moved-*"); len(aside) != 1 {
				t.Errorf("the pod's link is now %q", aside)
			}
		})
	}
}

func TestOnlyEmptyMountPointsOfEarlierStartsAreRemoved(t *testing.T) {
	testns.EmptyRoot(t)
	check(t, os.MkdirAll(filepath.Dir(mountPointsFile), 0o755), os.Mkdir("/own", 0o755))
	check(t, renewMountPoints(map[string]bool{"/gone/deep": true, "/stays": true, "/used": true, "/own": true, "/file": false, "/written": false, "/changes": true}))
	for _, dir := range []string{"/gone/deep", "/stays", "/changes"} {
		check(t, os.MkdirAll(dir, 0o755))
	}
	put(t, "/used/file", "")
	put(t, "/file", "")
	put(t, "/written", "a pod's")

	check(t, renewMountPoints(map[string]bool{"/stays": true, "/changes": false}))
	for path, want := range map[string]bool{"/gone": false, "/file": false, "/changes": false, "/stays": true, "/used/file": true, "/own": true, "/written": true} {
		if _, err := os.Lstat(path); (err == nil) != want {
			t.Errorf("%s: got %v, want it to exist: %v", path, err, want)
		}
	}
}
