package monitor

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestTheNextMonitorGoesOnFromTheRecord(t *testing.T) {
	cmd := exec.Command("sh")
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
	}
	in, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	check(t, errors.Join(inErr, outErr, cmd.Start()))
	defer time.AfterFunc(time.Minute, func() { _ = cmd.Process.Kill() }).Stop()
	killed := make(chan string, 2)
	options := Options{Bundles: t.TempDir(), OOMKilled: func(id string) { killed <- id }}
	check(t, os.Mkdir(options.Bundles+"/c", 0o700))
	memory := func(bytes int64) *specs.LinuxResources {
		return &specs.LinuxResources{Memory: &specs.LinuxMemory{Limit: &bytes}}
	}
	first := New(t.Context(), options)
	check(t, first.Add(Task{ID: "c", PID: cmd.Process.Pid, Spec: &specs.Spec{Linux: &specs.Linux{Resources: memory(1 << 30)}}}))
	check(t, first.Update("c", memory(30e6)))
	first.Remove("c")

	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	next := New(ctx, options)
	go next.Run(ctx)
	figures := func() Figures {
		all, _ := next.Measure(ctx, func(string) bool { return true })
		if len(all) != 1 {
			t.Fatalf("the figures are %+v", all)
		}
		return all[0]
	}
	shell := func(script string) {
		_, err := fmt.Fprintln(in, script)
		check(t, err)
	}
	// Eight processes share these 5 MB.
	shell(`x=$(head -c 5000000 /dev/zero | tr '\0' x); for i in 1 2 3 4 5 6 7; do (sleep 600; :) & done; echo`)
	_, err := bufio.NewReader(out).ReadString('\n')
	check(t, err)
	time.Sleep(5 * fast)
	if f := figures(); f.Anon < 5e6 || f.OOMKills > 0 || f.Limits.Memory != 30e6 {
		t.Errorf("below its limit, the container has %+v", f)
	}

	shell(`dd if=/dev/zero bs=40M count=1 | sleep 600`)
	if err := cmd.Wait(); err == nil || len(killed) != 1 || figures().OOMKills != 1 {
		t.Errorf("above its limit, the container ends with %v, %d events and %+v", err, len(killed), figures())
	}
}

func TestAContainerThatNearsItsLimitIsLookedAtSooner(t *testing.T) {
	const limit = 1000
	for name, c := range map[string]struct {
		from, to uint64
		want     bool
	}{"steady": {990, 990, false}, "falling": {990, 900, false}, "far away": {100, 200, false}, "two seconds away": {700, 800, true}} {
		now := time.Now()
		w := memoryWatch{held: c.from, looked: now.Add(-slow)}
		if w.note(now, c.to, limit); w.hurryUntil.After(now) != c.want {
			t.Errorf("%s: got %v", name, !c.want)
		}
	}
}
