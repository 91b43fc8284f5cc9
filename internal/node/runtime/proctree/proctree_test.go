package proctree

import (
	"bufio"
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// contain runs a script in namespaces of its own, until it has printed a line.
func contain(t *testing.T, tree *Tree, census *Census, script string) (*Group, *Set) {
	t.Helper()
	cmd := exec.Command("sh", "-c", "read go; "+script+"\necho ready; kill -STOP $$")
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWCGROUP,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
	}
	in, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr, cmd.Start()); err != nil {
		t.Fatal(err)
	}
	g, err := tree.Add(cmd.Process.Pid)
	set, trackErr := census.Track(cmd.Process.Pid)
	if err := errors.Join(err, trackErr); err != nil {
		t.Fatal(err)
	}
	census.Update()
	in.Close()
	t.Cleanup(func() {
		set.Close()
		if err := g.Kill(context.Background()); err != nil {
			t.Error(err)
		}
		g.Close()
	})
	if _, err := bufio.NewReader(out).ReadString('\n'); err != nil {
		t.Fatal(err)
	}
	census.Update()
	return g, set
}

func TestGroupsKeepTheirOwnProcesses(t *testing.T) {
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		t.Fatal(err)
	}
	var tree Tree
	var census Census
	// A child, an orphan, and an orphan in another mount namespace.
	busy, busySet := contain(t, &tree, &census, `sleep 600 & (setsid sleep 600 &); unshare -m sh -c 'sleep 600 &'
		held=$(head -c 20000000 /dev/zero | tr '\0' x); echo ready; wait`)
	idle, idleSet := contain(t, &tree, &census, "")

	pids := busy.PIDs()
	if len(pids) != 4 || len(idle.PIDs()) != 1 {
		t.Fatalf("found %v and %v, want 4 processes and 1", pids, idle.PIDs())
	}
	if counted := busySet.PIDs(); !slices.Equal(slices.Sorted(slices.Values(counted)), slices.Sorted(slices.Values(pids))) || len(idleSet.PIDs()) != 1 {
		t.Errorf("the census has %v and %v, want %v and one more", counted, idleSet.PIDs(), pids)
	}
	if b, i := busySet.Memory(), idleSet.Memory(); b.Anon < 20e6 || i.Resident == 0 || i.Resident > 10e6 {
		t.Errorf("the busy container uses %+v, and the idle one %+v", b, i)
	}
	if b, i := busySet.Sample(), idleSet.Sample(); b.HeldAtLeast < 20e6 || b.HeldAtMost < b.HeldAtLeast || b.MinorFaults < 10*i.MinorFaults || b.Ran <= i.Ran {
		t.Errorf("the counters of the busy container are %+v, and those of the idle one %+v", b, i)
	}
	listed, scanned := listedChildren(os.Getpid()), scannedChildren()(os.Getpid())
	if slices.Sort(listed); kernelListsChildren() && !slices.Equal(listed, slices.Sorted(slices.Values(scanned))) {
		t.Errorf("the kernel lists the children %v, and a scan finds %v", listed, scanned)
	}
	if err := busy.Kill(t.Context()); err != nil {
		t.Fatal(err)
	}
	// A process that is ending leaves its namespaces, and so its group, a moment before it is dead.
	deadline := time.Now().Add(time.Minute)
	for _, pid := range pids {
		for p, ok := readProcess(pid); ok && !p.dead; p, ok = readProcess(pid) {
			if time.Sleep(time.Millisecond); time.Now().After(deadline) {
				t.Fatalf("process %d outlived its container", pid)
			}
		}
	}
	if left := busySet.PIDs(); len(left) > 0 {
		t.Errorf("the census still has %v", left)
	}
	if len(idle.PIDs()) != 1 {
		t.Error("the other container was killed too")
	}
}

func TestPIDsGoRound(t *testing.T) {
	for _, c := range []struct {
		pid, since, newest int
		want               bool
	}{{10, 10, 20, false}, {11, 10, 20, true}, {20, 10, 20, true}, {21, 10, 20, false}, {10, 10, 10, false}, {31000, 30000, 400, true}, {400, 30000, 400, true}, {401, 30000, 400, false}} {
		if got := handedOut(c.pid, c.since, c.newest); got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}

func TestParseStatIgnoresTheName(t *testing.T) {
	p, ok := parseStat(7, []byte("7 (a) Z 1 (b) S 3 7 7 0 -1 0 10 20 1 2 100 200 300 400 20 0 5 0 999 0 77\n"))
	want := process{identity: identity{7, 999}, parent: 3, threads: 5, pages: 77, counters: counters{400, 600, 30, 3}}
	if !ok || p != want {
		t.Errorf("got %+v, want %+v", p, want)
	}
}

// Processes start, work and end at random. One that is waited for in the
// container counts in full, and any other up to its last reading.
func TestMeterCountsEachTickOnce(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		var m meter
		var live []process
		var worked uint64
		for next := 1; next < 100; next++ {
			p := process{identity: identity{next, uint64(next)}}
			if i := random.IntN(len(live) + 1); i < len(live) {
				p.parent = live[i].pid
			}
			live = append(live, p)
			ticks := random.Uint64N(50)
			live[random.IntN(len(live))].userTicks += ticks
			worked += ticks
			for range random.IntN(3) {
				i := random.IntN(len(live))
				ended := live[i]
				parent := slices.IndexFunc(live, func(p process) bool { return p.pid == ended.parent })
				if len(live) == 1 || slices.ContainsFunc(live, func(p process) bool { return p.parent == ended.pid }) {
					continue
				} else if parent >= 0 {
					live[parent].userTicks += ended.userTicks
				} else {
					m.add(slices.Clone(live))
				}
				live = slices.Delete(live, i, i+1)
			}
			if random.IntN(3) == 0 {
				if got := m.add(slices.Clone(live)).userTicks; got != worked {
					t.Fatalf("seed %d: counted %d ticks of %d", seed, got, worked)
				}
			}
		}
	}
}
