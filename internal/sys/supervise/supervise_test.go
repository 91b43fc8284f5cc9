package supervise

import (
	"context"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

// serve is a script's end: report ready, then wait for a signal.
const serve = `echo >&$KELP_READY_FD; while :; do sleep 0.02; done`

func script(dir, name, text string, needs ...string) Process {
	return Process{Name: name, Needs: needs, Notifies: true, Log: io.Discard, Command: func() *exec.Cmd {
		cmd := exec.Command("sh", "-c", text)
		cmd.Dir = dir
		return cmd
	}}
}

// run starts g. await returns the first statuses that satisfy its argument.
func run(t *testing.T, g *Group) (await func(func([]Status) bool) []Status, stop func() error) {
	changes := make(chan []Status, 1000)
	g.OnChange = func(s []Status) { changes <- s }
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	go func() { ended <- g.Run(ctx) }()
	await = func(ok func([]Status) bool) []Status {
		t.Helper()
		for {
			select {
			case s := <-changes:
				if ok(s) {
					return s
				}
			case err := <-ended:
				t.Fatalf("the group ended: %v", err)
			case <-time.After(time.Minute):
				t.Fatal("the status never came")
			}
		}
	}
	return await, func() error { cancel(); return <-ended }
}

func TestStartsOnReadinessAndStopsInReverse(t *testing.T) {
	dir := t.TempDir()
	first := script(dir, "a", `trap 'echo stop a >>order; exit' TERM; sleep 0.2; echo start a >>order; `+serve)
	first.BeforeStop = func() { _ = exec.Command("sh", "-c", "echo before a >>"+filepath.Join(dir, "order")).Run() }
	await, stop := run(t, &Group{Processes: []Process{
		first,
		script(dir, "b", `trap 'sleep 0.2; echo stop b >>order; exit' TERM; echo start b >>order; `+serve, "a"),
	}})
	await(func(s []Status) bool { return s[1].State == Running })
	if err := stop(); err != nil {
		t.Fatal(err)
	}
	order, _ := os.ReadFile(filepath.Join(dir, "order"))
	if want := "start a\nstart b\nstop b\nbefore a\nstop a\n"; string(order) != want {
		t.Errorf("got %q, want %q", order, want)
	}
}

func TestRestartsWithGrowingDelay(t *testing.T) {
	var log strings.Builder
	p := script("", "a", serve)
	p.Log = &log
	await, stop := run(t, &Group{Processes: []Process{p}})
	for restarts := range 3 {
		s := await(func(s []Status) bool { return s[0].State == Running && s[0].Restarts == restarts })
		_ = syscall.Kill(s[0].PID, syscall.SIGKILL)
	}
	s := await(func(s []Status) bool { return s[0].State == Running && s[0].Restarts == 3 })
	if err := stop(); err != nil || s[0].LastExit != "signal: killed" || !s[0].CrashLoop {
		t.Errorf("got %+v, %v", s, err)
	}
	for _, delay := range []string{"in 100ms", "in 200ms", "in 400ms"} {
		if !strings.Contains(log.String(), delay) {
			t.Errorf("no restart %s in %q", delay, log.String())
		}
	}
}

func TestARestartOnRequestIsNoFailure(t *testing.T) {
	g := &Group{Processes: []Process{script("", "a", serve), script("", "b", serve)}}
	await, stop := run(t, g)
	first := await(func(s []Status) bool { return s[0].State == Running && s[1].State == Running })
	last := first
	for range 4 {
		g.Restart("a")
		last = await(func(s []Status) bool { return s[0].State == Running && s[0].PID != last[0].PID })
	}
	if err := stop(); err != nil || last[0].Restarts > 0 || last[0].CrashLoop || last[1] != first[1] {
		t.Errorf("got %+v, %v", last, err)
	}
}

func TestFailureToStartEndsTheGroupWithLastWords(t *testing.T) {
	for text, want := range map[string]string{
		`echo noise; echo "fatal: bad flag"; echo more; exit 1`:                                                                      "a did not start: bad flag",
		`echo noise; echo oops >&2; exit 3`:                                                                                          "a did not start: exit status 3: oops",
		`echo "panic: nil map"; seq 9999; exit 2`:                                                                                    "a did not start: exit status 2: panic: nil map",
		`echo "panic: a child's"; echo "fatal error: out of memory"; seq 9; exit 2`:                                                  "a did not start: exit status 2: fatal error: out of memory",
		`echo "panic: a child's"; echo oops; exit 1`:                                                                                 "a did not start: exit status 1: oops",
		`printf 'fatal\tno space\nwal.Save\n\twal.go:12\nraft.run\n\traft.go:3\n'; exit 1`:                                           "a did not start: exit status 1: fatal\tno space",
		`printf 'F0101 no space\n\ngoroutine 1 [running]:\n'; for i in $(seq 999); do printf 'f()\n\tf.go:1 +0x1\n'; done; exit 255`: "a did not start: exit status 255: F0101 no space",
		`printf 'SIGABRT: abort\nrip 0x1'; exit 2`:                                                                                   "a did not start: exit status 2: SIGABRT: abort",
		`kill -KILL $$`: "a did not start: signal: killed",
	} {
		dir := t.TempDir()
		g := Group{Processes: []Process{script(dir, "a", text), script(dir, "b", "touch ran", "a")}}
		if err := g.Run(t.Context()); err == nil || err.Error() != want {
			t.Errorf("got %v, want %q", err, want)
		}
		if _, err := os.Stat(filepath.Join(dir, "ran")); err == nil {
			t.Error("b ran although a was never ready")
		}
	}
}

func TestStopEscalatesToKill(t *testing.T) {
	await, stop := run(t, &Group{StopTimeout: 50 * time.Millisecond, Processes: []Process{script("", "a", `trap '' TERM; `+serve)}})
	s := await(func(s []Status) bool { return s[0].State == Running })
	if err := stop(); err != nil || syscall.Kill(s[0].PID, 0) == nil {
		t.Errorf("the process outlived the group: %v", err)
	}
}
