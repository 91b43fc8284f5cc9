// Package testns runs a package's tests as the root of a user namespace, as the
// node runs its code. There they can mount, and give files away, with no
// privilege on the machine.
package testns

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	osuser "os/user"
	"path/filepath"
	"runtime"
	"strconv"
	"testing"

	"github.com/moby/sys/user"
	"golang.org/x/sys/unix"

	"kelp/internal/host/sandbox/userns"
)

// grant is the size of a usual line in /etc/subuid, and the highest ID for tests.
const grant = 1 << 16

// idsEnv is set in the namespace, to the number of its IDs.
const idsEnv = "KELP_TESTNS_IDS"

// No test may run on the main thread. It cannot end, so it would keep the test's
// namespaces and IDs.
func init() { runtime.LockOSThread() }

// Enter is the first call of a TestMain. It runs the program again in the
// namespace, and returns only there.
func Enter() {
	var err error
	switch {
	case len(os.Args) > 1 && os.Args[1] == userns.Entry:
		err = userns.Enter(os.Args[2:])
	case os.Getenv(idsEnv) != "":
		return
	default:
		err = runInside()
	}
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Exited() {
		os.Exit(exit.ExitCode())
	} else if err != nil {
		fmt.Fprintln(os.Stderr, "run the tests in a user namespace:", err)
		os.Exit(1)
	}
	os.Exit(0)
}

func runInside() error {
	ids := userns.IDs{UIDs: granted("/etc/subuid", os.Geteuid()), GIDs: granted("/etc/subgid", os.Getegid())}
	cmd := userns.Command(os.Args[1:]...)
	cmd.Env = append(os.Environ(), fmt.Sprint(idsEnv, "=", min(ids.UIDs.Size(), ids.GIDs.Size())))
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr.Cloneflags = unix.CLONE_NEWCGROUP
	if err := userns.Start(cmd, ids); err != nil {
		return err
	}
	return cmd.Wait()
}

// granted returns the account's own ID, and its subordinate IDs if it has any.
func granted(file string, own int) userns.Map {
	if os.Geteuid() == 0 {
		return userns.Map{{Start: 0, Count: 1 + grant}}
	}
	names := map[string]bool{strconv.Itoa(os.Geteuid()): true}
	if me, err := osuser.Current(); err == nil {
		names[me.Username] = true
	}
	ids := userns.Map{{Start: uint32(own), Count: 1}}
	// An account with no such file has no grant.
	lines, _ := user.ParseSubIDFileFilter(file, func(s user.SubID) bool { return names[s.Name] && s.Count >= grant })
	if len(lines) > 0 {
		ids = append(ids, userns.Range{Start: uint32(lines[0].SubID), Count: grant})
	}
	return ids
}

// NeedIDs is for a test that uses other IDs than 0, up to 65536. Only an
// admin can grant those, so an account with none skips it.
func NeedIDs(t *testing.T) {
	t.Helper()
	if !HasIDs(t) {
		t.Skipf("this account lacks %d IDs in /etc/subuid and /etc/subgid; get them, or run make test", grant)
	}
}

// HasIDs is NeedIDs for a test that can do without.
func HasIDs(t *testing.T) bool { return entered(t) > grant }

// entered returns the number of IDs in the namespace.
func entered(t *testing.T) int {
	t.Helper()
	ids, err := strconv.Atoi(os.Getenv(idsEnv))
	if err != nil {
		t.Fatal("the package's TestMain must call testns.Enter")
	}
	return ids
}

// EmptyRoot gives the calling goroutine, and no other, a mount namespace whose
// root is a new tmpfs with only /proc and /dev. So a test may use any absolute
// path, and leaves nothing behind. A subtest must call it for itself.
func EmptyRoot(t *testing.T) {
	t.Helper()
	entered(t)
	runtime.LockOSThread() // Never unlocked: the thread and its mounts end with the test.
	must := func(err error) {
		if t.Helper(); err != nil {
			t.Fatal("make an empty root: ", err)
		}
	}
	const root = "/tmp"
	must(unix.Unshare(unix.CLONE_NEWNS))
	must(unix.Mount("", "/", "", unix.MS_PRIVATE|unix.MS_REC, ""))
	must(unix.Mount("tmpfs", root, "tmpfs", 0, "mode=0755"))
	for _, dir := range []string{"/proc", "/dev"} {
		must(os.Mkdir(filepath.Join(root, dir), 0o755))
		must(unix.Mount(dir, filepath.Join(root, dir), "", unix.MS_BIND|unix.MS_REC, ""))
	}
	must(unix.Chroot(root))
	must(unix.Chdir("/"))
}
