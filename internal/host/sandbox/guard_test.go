package sandbox

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"kelp/internal/contract/config"
	"kelp/internal/contract/nodefs"
	"kelp/internal/sys/mount"
	"kelp/test/testns"
)

const (
	home     = "/home/ann"
	stateDir = home + "/.local/kelp"
	session  = "/run/user/1000"
)

func check(t *testing.T, errs ...error) {
	if t.Helper(); errors.Join(errs...) != nil {
		t.Fatal(errors.Join(errs...))
	}
}

// newHost gives the test a root that looks like a user's host. Each folder has
// a file called "file".
func newHost(t *testing.T) {
	testns.EmptyRoot(t)
	check(t, mount.New("tmpfs", session, 0, ""))
	for _, dir := range []string{home, home + "/src", home + "/src/lib", home + "/.local/kelp-notes", stateDir, stateDir + "/keys", stateDir + "/payload", stateDir + "/data", session, session + "/app", "/srv"} {
		check(t, os.MkdirAll(dir, 0o755), os.WriteFile(dir+"/file", []byte("text"), 0o644))
	}
}

// parseMounts reads a list of values of --mount.
func parseMounts(t *testing.T, list string) (mounts []config.Mount) {
	for text := range strings.FieldsSeq(list) {
		m, err := config.ParseMount(text)
		check(t, err)
		mounts = append(mounts, m.Resolve("/", home))
	}
	return mounts
}

func TestWhichMountsAreRefused(t *testing.T) {
	const isState, throughLink = "part of kelp's own state", "goes through the link "
	for _, c := range []struct{ name, mounts, refused, refusal string }{
		{"a folder and a file", "~/src ~/file", "", ""},
		{"a folder above the state", "~ /", "", ""},
		{"a folder whose name begins as the state's", "~/.local/kelp-notes", "", ""},
		{"one that is missing", "/srv ~/absent", home + "/absent", "no such file"},
		{"a link to nothing", "/links/dangling", "/links/dangling", "no such file"},
		{"a link to itself", "/links/loop", "/links/loop", "too many levels"},

		{"the state", stateDir, stateDir, isState},
		{"the state, read-only", stateDir + ":ro", stateDir, isState},
		{"a file of the state", stateDir + "/keys/file", stateDir + "/keys/file", isState},
		{"a link into the state", "/links/keys", "/links/keys", isState},
		{"the state in a bind mount of the home", "/binds/home/.local/kelp/keys", "/binds/home/.local/kelp/keys", isState},
		{"a bind mount of a part of the state", "/binds/keys", "/binds/keys", isState},
		{"a disk that is mounted in the state", stateDir + "/disk", stateDir + "/disk", isState},

		{"a link that no mount holds", "~/src/link", "", ""},
		{"a link in a read-only mount", "~/src:ro ~/src/link", "", ""},
		{"a link beside a writable mount", "~/src/lib ~/src/link", "", ""},
		{"a link in a writable mount", "~/src ~/src/link", home + "/src/link", throughLink + home + "/src/link"},
		{"a link in a later writable mount", "~/src/link:ro ~", home + "/src/link", throughLink + home + "/src/link"},
		{"a path through such a link", "~/src ~/src/link/file", home + "/src/link/file", throughLink + home + "/src/link"},
		{"a link to such a link", "~/src /links/chain", "/links/chain", throughLink + home + "/src/link"},
		{"a relative link to such a link", "~/src /links/relative", "/links/relative", throughLink + home + "/src/link"},
		{"a link in a folder that is mounted by another path", "/binds/home ~/src/link", home + "/src/link", throughLink + home + "/src/link"},
		{"a link in the mount that it leads to", "~/src/up", home + "/src/up", throughLink + home + "/src/up"},
	} {
		t.Run(c.name, func(t *testing.T) {
			newHost(t)
			check(t, os.Mkdir("/links", 0o755), mount.New("tmpfs", stateDir+"/disk", 0, ""), mount.Bind(home, "/binds/home"), mount.Bind(stateDir+"/keys", "/binds/keys"))
			for link, target := range map[string]string{
				"/links/dangling": "nowhere", "/links/loop": "loop", "/links/keys": stateDir + "/keys",
				"/links/chain": home + "/src/link", "/links/relative": "../srv/../home/ann/src/link",
				home + "/src/link": "/srv", home + "/src/up": "..",
			} {
				check(t, os.Symlink(target, link))
			}
			err := CheckMounts(parseMounts(t, c.mounts), stateDir)
			if c.refusal == "" {
				check(t, err)
			} else if refused, ok := errors.AsType[*MountError](err); !ok || refused.Mount.Host != c.refused || !strings.Contains(err.Error(), c.refusal) {
				t.Errorf("got %v, want %s refused with %q", err, c.refused, c.refusal)
			}
		})
	}
}

// access is what the node can do with a file.
type access string

const (
	hidden   access = "hidden"
	readOnly access = "read-only"
	writable access = "writable"
)

func accessTo(path string) access {
	if text, _ := os.ReadFile(path); len(text) == 0 {
		return hidden
	} else if errors.Is(unix.Access(path, unix.W_OK), unix.EROFS) {
		return readOnly
	}
	return writable
}

// staged stages the mounts, and returns the spec.
func staged(t *testing.T, mounts string) Spec {
	t.Helper()
	spec := Spec{
		Stage: stateDir + "/stage", Payload: stateDir + "/payload", Data: stateDir + "/data",
		Mounts: parseMounts(t, mounts), Hide: []string{stateDir, session, "/absent"},
	}
	check(t, stage(spec))
	return spec
}

func TestWhatAMountShowsTheNode(t *testing.T) {
	bind := func(source, target string) func() error { return func() error { return mount.Bind(source, target) } }
	// Paths start at the first mount.
	type files = map[string]access
	for _, c := range []struct {
		name, mounts string
		prepare      func() error
		want         files
	}{
		{"the home", "~", nil, files{"file": writable, ".local/kelp-notes/file": writable, ".local/kelp/file": hidden, ".local/kelp/keys/file": hidden}},
		{"the home, read-only", "~:ro", nil, files{"file": readOnly, "src/file": readOnly, ".local/kelp/file": hidden}},
		{"a disk in a read-only mount", "~:ro", bind("/srv", home+"/disk"), files{"disk/file": readOnly}},
		{"the host's root", "/:/host", nil, files{"srv/file": writable, stateDir + "/file": hidden, session + "/file": hidden}},
		{"a file", "~/file:ro", nil, files{"": readOnly}},
		{"the home by a link", "/link", func() error { return os.Symlink(home, "/link") }, files{"file": writable, ".local/kelp/file": hidden}},
		{"the home by a bind mount", "/mnt", bind(home, "/mnt/a"), files{"a/file": writable, "a/.local/kelp/file": hidden}},
		{"the state by two paths", "~", bind(stateDir, home+"/src/again"), files{".local/kelp/file": hidden, "src/again/file": hidden}},
		{"a part of the state by a bind mount", "/srv", bind(stateDir+"/keys", "/srv/keys"), files{"file": writable, "keys/file": hidden}},
		{"a file of the state by a bind mount", "/srv:ro", bind(stateDir+"/keys/file", "/srv/key"), files{"file": readOnly, "key": hidden}},
		{"a part of the session by a bind mount", "/srv", bind(session+"/app", "/srv/app"), files{"app/file": hidden}},
		{"a bind mount within the state", "~", bind(stateDir+"/keys", stateDir+"/again"), files{".local/kelp/again/file": hidden}},
		{"the session, asked for by name", session, bind(session+"/app", session+"/again"), files{"file": writable, "again/file": writable}},
		{"a part of the session, asked for by name", session + "/app", nil, files{"file": writable}},

		{"a read-only mount in a writable one", "~ ~/src/lib:ro", nil, files{"src/file": writable, "src/lib/file": readOnly}},
		{"a read-only file in a writable mount", "~ ~/src/file:ro", nil, files{"src/file": readOnly, "src/lib/file": writable}},
		{"a read-only mount by another path", "/mnt ~/src:ro", bind(home, "/mnt/a"), files{"a/file": writable, "a/src/file": readOnly}},
		{"a read-only mount that holds the state", "/home ~:ro", nil, files{"ann/file": readOnly, "ann/.local/kelp/file": hidden}},
		{"a writable mount in a read-only one", "~/src/lib ~/src:ro", nil, files{"file": writable}},
	} {
		t.Run(c.name, func(t *testing.T) {
			newHost(t)
			if c.prepare != nil {
				check(t, c.prepare())
			}
			spec := staged(t, c.mounts)
			for path, want := range c.want {
				if got := accessTo(filepath.Join(spec.Stage, nodefs.StagedMount(0), path)); got != want {
					t.Errorf("%q is %s, want it %s", path, got, want)
				}
			}
		})
	}
}

func TestTheNodeGetsItsDataAndCannotChangeItsPrograms(t *testing.T) {
	newHost(t)
	stage := staged(t, "").Stage
	if data, programs := accessTo(stage+nodefs.Var+"/file"), accessTo(stage+nodefs.Payload+"/file"); data != writable || programs != readOnly {
		t.Errorf("the data is %s, and the programs are %s", data, programs)
	}
}

// Else the node could put its own folder where the next start looks for its config.
func TestTheNodeCannotMoveAGuardedFolderAside(t *testing.T) {
	newHost(t)
	spec := staged(t, "/home ~/src/lib:ro")
	in := spec.Stage + nodefs.StagedMount(0)
	for _, dir := range []string{"/ann", "/ann/.local", "/ann/.local/kelp", "/ann/src", "/ann/src/lib"} {
		if err := os.Rename(in+dir, in+dir+".old"); !errors.Is(err, unix.EBUSY) {
			t.Fatalf("renaming %s gives %v", dir, err)
		}
	}
	if err := os.WriteFile(in+"/ann/.local/kelp/new", nil, 0o644); !errors.Is(err, unix.EROFS) {
		t.Errorf("writing in the mask gives %v", err)
	}
	check(t, os.Rename(in+"/ann/.local/kelp-notes", in+"/ann/.local/notes"))
}

func TestTheHostsCgroupsAreReadOnly(t *testing.T) {
	newHost(t)
	check(t, mount.New("cgroup2", "/srv/cgroup", 0, ""))
	spec := staged(t, "/srv /srv/cgroup")
	for _, dir := range []string{nodefs.StagedMount(0) + "/cgroup", nodefs.StagedMount(1)} {
		// A write would not tell: most accounts may write to no cgroup anyway.
		var fs unix.Statfs_t
		if err := unix.Statfs(spec.Stage+dir, &fs); err != nil || fs.Type != unix.CGROUP2_SUPER_MAGIC || fs.Flags&unix.ST_RDONLY == 0 {
			t.Errorf("%s is no read-only cgroup: %+v, %v", dir, fs, err)
		}
	}
}

func TestWhichLaterMountsOfTheHostsArrive(t *testing.T) {
	for _, c := range []struct {
		name, mounts, dir string
		arrives           bool
	}{
		{"in a writable mount", "~", "src", true},
		{"in a read-only mount, where it would be writable", "~:ro", "src", false},
		{"in a read-only part of a writable mount", "~ ~/src:ro", "src/lib", false},
		{"a new login's session", "/run", "user/1001", false},
		{"a new login's session, in a mount of them all", "/run/user", "1001", false},
	} {
		t.Run(c.name, func(t *testing.T) {
			newHost(t)
			check(t, os.Mkdir("/run/user/1001", 0o755), mount.Propagation("/", unix.MS_SHARED|unix.MS_REC))
			host, err := os.Open("/proc/thread-self/ns/mnt")
			check(t, err)
			defer host.Close()
			root, err := os.Open("/")
			check(t, err)
			defer root.Close()
			spec := staged(t, c.mounts)

			mounted := make(chan error)
			go func() {
				runtime.LockOSThread() // Never unlocked, since it joins the host's namespace.
				if err := errors.Join(unix.Unshare(unix.CLONE_FS), unix.Setns(int(host.Fd()), unix.CLONE_NEWNS), root.Chdir()); err != nil {
					mounted <- err
					return
				}
				mounted <- unix.Mount("srv", filepath.Join(".", spec.Mounts[0].Host, c.dir), "", unix.MS_BIND, "")
			}()
			check(t, <-mounted)
			if arrived := sameFile(filepath.Join(spec.Stage, nodefs.StagedMount(0), c.dir), "/srv"); arrived != c.arrives {
				t.Errorf("it arrived: %v", arrived)
			}
		})
	}
}

func TestInitLearnsWhereTheGuardedFoldersAre(t *testing.T) {
	newHost(t)
	check(t, mount.Bind(home+"/src", "/mnt"))
	paths := func(origins []mount.Origin) (paths []string) {
		for _, o := range origins {
			paths = append(paths, o.Path)
		}
		return paths
	}
	got, err := locateGuarded(Spec{Mounts: parseMounts(t, "/srv /mnt/lib:ro"), Hide: []string{stateDir, session, "/absent"}})
	// The session is a file system of its own.
	if err != nil || !slices.Equal(paths(got.Hidden), []string{stateDir, "/"}) || !slices.Equal(paths(got.ReadOnly), []string{home + "/src/lib"}) {
		t.Errorf("got %+v, %v", got, err)
	}
}
