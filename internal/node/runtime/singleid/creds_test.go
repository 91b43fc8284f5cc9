package singleid

import (
	"math/rand/v2"
	"os"
	"runtime"
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"kelp/test/testns"
)

// The kernel is the judge: a thread makes the calls that the model is given.
func TestModelFollowsTheKernel(t *testing.T) {
	testns.NeedIDs(t)
	random := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		done := make(chan struct{})
		go func() {
			defer close(done)
			runtime.LockOSThread() // It ends with the goroutine, and its IDs with it.
			compareWithKernel(t, random)
		}()
		<-done
	}
}

func compareWithKernel(t *testing.T, random *rand.Rand) {
	pick := func() uint32 { return []uint32{0, 0, 1, 2, unchanged}[random.IntN(5)] }
	who := initial(specs.User{})
	for range 6 {
		a, b, c := pick(), pick(), pick()
		call := []struct {
			number uintptr
			model  setter
		}{
			{unix.SYS_SETUID, setID(a)}, {unix.SYS_SETREUID, setREID(a, b)}, {unix.SYS_SETRESUID, setRESID(a, b, c)},
		}[random.IntN(3)]
		_, _, errno := unix.RawSyscall(call.number, uintptr(a), uintptr(b), uintptr(c))
		real, effective, saved := unix.Getresuid()
		want := ids{uint32(real), uint32(effective), uint32(saved), uint32(effective)}
		got, value := call.model(who.uids, who.capable)
		if got != want || value != failure(errno) {
			t.Errorf("call %d(%d, %d, %d) as %v: got %v and %d; the kernel has %v and %v", call.number, a, b, c, who.uids, got, value, want, errno)
			return
		}
		who = who.withUIDs(got)
	}
}

func TestFSIDReturnsTheOldOne(t *testing.T) {
	if got, old := setFSID(5)(all(0), true); got.fs != 5 || old != 0 {
		t.Errorf("as root: %v, %d", got, old)
	}
	if got, old := setFSID(5)(all(7), false); got.fs != 7 || old != 7 {
		t.Errorf("as another user: %v, %d", got, old)
	}
}

func TestIdentityIsKeptInTheProcess(t *testing.T) {
	root, web := initial(specs.User{}), initial(specs.User{UID: 33, AdditionalGids: []uint32{5, 4}})
	table, pid := newTable(root), os.Getpid()
	if got, err := table.get(pid); err != nil || got != root {
		t.Fatalf("at first: %v, %v", got, err)
	}
	for _, want := range []creds{web, root, web} {
		if err := table.set(pid, want); err != nil {
			t.Fatal(err)
		}
		if got, err := table.get(pid); err != nil || got != want {
			t.Fatalf("got %v, %v; want %v", got, err, want)
		}
	}
	for uid := uint32(1000); table.set(pid, initial(specs.User{UID: uid})) == nil; uid++ {
		if len(table.list) > maxCreds {
			t.Fatal("the table grows without bound")
		}
	}
	if err := table.set(pid, root); err != nil {
		t.Errorf("a known identity in a full table: %v", err)
	}
}
