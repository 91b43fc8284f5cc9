package testhost

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func waitFor(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting for ", what)
		}
	}
}

func TestUsersAreTheHostsOwn(t *testing.T) {
	before := must(os.ReadFile("/etc/passwd"))
	_, hosts := Start(t, "a")
	u := must(hosts[0].AddUser("ann", UserOptions{}))
	got := must(u.Run(t.Context(), "sh", "-c", "id -un; hostname; pwd; grep CapEff /proc/self/status"))
	if want := "ann\na\n" + u.Home + "\nCapEff:\t0000000000000000\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	if after := must(os.ReadFile("/etc/passwd")); !slices.Equal(before, after) {
		t.Error("the machine's /etc/passwd changed")
	}
	if err := u.Command(t.Context(), "true").Cmd.Run(); !errors.Is(err, errBare) {
		t.Errorf("a command started outside its host: %v", err)
	}
	if hosts[0].WriteFile("/etc/../usr/file", "", 0o644) == nil {
		t.Error("wrote a file of the machine")
	}
}

func TestGrantsShowInTheHostsViewOfProcesses(t *testing.T) {
	_, hosts := Start(t, "a")
	h := hosts[0]
	for i, count := range []int{0, 5_000_000} {
		u := must(h.AddUser(fmt.Sprint("user", i), UserOptions{SubIDs: count}))
		cmd := u.Command(t.Context(), "unshare", "--user", "sh", "-c", "echo $$; exec sleep 600")
		out := must(cmd.StdoutPipe())
		check(t, cmd.Start())
		var pid int
		must(fmt.Fscan(out, &pid))
		must(u.Run(t.Context(), "newuidmap", fmt.Sprint(pid), "0", fmt.Sprint(u.FirstSubID), fmt.Sprint(u.SubIDs)))
		want := []IDRange{{0, u.FirstSubID, uint32(max(count, 65536))}}
		if got := must(u.Processes()); len(got) != 1 || got[0].PID != pid || !slices.Equal(got[0].UIDMap, want) {
			t.Fatalf("got %#v, want PID %d with %v", got, pid, want)
		}
		check(t, h.Signal(pid, syscall.SIGKILL))
		if cmd.Wait() == nil {
			t.Error("the process outlived SIGKILL")
		}
	}
	must(h.AddUser("plain", UserOptions{SubIDs: NoSubIDs}))
	if grants := must(h.ReadFile("/etc/subuid")); strings.Contains(grants, "plain") {
		t.Errorf("a user without a grant is in /etc/subuid:\n%s", grants)
	}
}

func TestHostsReachEachOtherAndNothingElse(t *testing.T) {
	_, hosts := Start(t, "a", "b")
	a, b := hosts[0], hosts[1]
	l := must(b.Listen("tcp", ":80"))
	defer l.Close()
	for network, from := range map[string]string{"tcp4": a.IPv4.String(), "tcp6": a.IPv6.String()} {
		defer must(a.Dial(t.Context(), network, "b.test:80")).Close()
		conn := must(l.Accept())
		conn.Close()
		if got := conn.RemoteAddr().(*net.TCPAddr).IP.String(); got != from {
			t.Errorf("%s: the client was %s, want %s", network, got, from)
		}
	}
	if got := must(a.Root().Run(t.Context(), "getent", "ahostsv4", "b.test")); !strings.HasPrefix(got, b.IPv4.String()) {
		t.Errorf("b.test resolved to %q", got)
	}
	var links []net.Interface
	check(t, a.Network.router.enter(syscall.CLONE_NEWNET, func() (err error) {
		links, err = net.Interfaces()
		return err
	}))
	for _, link := range links {
		if link.Flags&net.FlagUp != 0 && !slices.Contains([]string{"lo", "lan", "port10", "port11"}, link.Name) {
			t.Errorf("the router has a way out: %s", link.Name)
		}
	}
}

func TestFaults(t *testing.T) {
	_, hosts := Start(t, "a", "b", "c")
	a, b, c := hosts[0], hosts[1], hosts[2]
	sink := must(b.ListenPacket("udp", ":9"))
	defer sink.Close()
	// arrived sends 100 datagrams and counts those that b gets. A last one over
	// b's loopback, which no fault touches, ends the count.
	arrived := func(from *Host) (count int) {
		conn := must(from.Dial(t.Context(), "udp", "b.test:9"))
		defer conn.Close()
		for range 100 {
			must(conn.Write([]byte("x")))
		}
		end := must(b.Dial(t.Context(), "udp", "127.0.0.1:9"))
		defer end.Close()
		must(end.Write([]byte(".")))
		for buf := []byte{0}; ; count++ {
			_, _, err := sink.ReadFrom(buf)
			check(t, err)
			if buf[0] == '.' {
				return count
			}
		}
	}
	check(t, Partition(a, b))
	if got := arrived(a); got != 0 {
		t.Errorf("%d datagrams crossed a partition", got)
	}
	waitFor(t, "a third host to get through", func() bool { return arrived(c) == 100 })
	check(t, Heal(a, b))
	waitFor(t, "the partition to heal", func() bool { return arrived(a) == 100 })
	check(t, b.SetLoss(50))
	waitFor(t, "half the datagrams to be lost", func() bool { n := arrived(a); return n > 30 && n < 70 })
}

// leaveDaemon starts a detached process on a new host, and returns the
// network and the machine's PID of the host's PID 1.
func leaveDaemon(ctx context.Context) (*Network, int) {
	n := must(NewNetwork(Options{}))
	h := must(n.AddHost("a"))
	u := must(h.AddUser("ann", UserOptions{}))
	must(u.Run(ctx, "sh", "-c", "touch file; setsid -f sleep 600 >/dev/null 2>&1"))
	must(0, u.Command(ctx, "sleep", "600").Start())
	return n, h.InitPID()
}

// gone reports whether a host has ended, which the kernel lets it do only after
// all its processes. The slot may have a new owner at once, so look for the file.
func gone(dir string, pid int) bool {
	_, fileErr := os.Stat(dir + "/a/ann/file")
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return fileErr != nil && (err != nil || strings.Contains(string(stat), ") Z "))
}

func TestCloseLeavesNothing(t *testing.T) {
	NeedRoot(t)
	n, pid := leaveDaemon(t.Context())
	if gone(n.Dir(), pid) {
		t.Fatal("the host never ran")
	}
	check(t, n.Close())
	if !gone(n.Dir(), pid) {
		t.Error("the host or its files outlived Close")
	}
}

func TestAKilledTestLeavesNothing(t *testing.T) {
	NeedRoot(t)
	if os.Getenv("TESTHOST_VICTIM") != "" {
		n, pid := leaveDaemon(t.Context())
		defer n.Close()
		fmt.Println(n.Dir(), pid)
		must(io.ReadAll(os.Stdin))
		return
	}
	victim := exec.Command(must(os.Executable()), "-test.run=^"+t.Name()+"$")
	victim.Env = append(os.Environ(), "TESTHOST_VICTIM=1")
	defer must(victim.StdinPipe()).Close()
	out := bufio.NewReader(must(victim.StdoutPipe()))
	check(t, victim.Start())
	var dir string
	var pid int
	must(fmt.Fscan(out, &dir, &pid))
	check(t, victim.Process.Kill())
	_ = victim.Wait() // it was killed
	waitFor(t, "the host and its files to go", func() bool { return gone(dir, pid) })
}
