//go:build e2e

package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"kelp/test/testhost"
)

// patience bounds every wait. It is far more than any needs, because the
// machine may be loaded: speed is for benchmarks to judge.
var patience = 5 * time.Minute

func init() {
	flag.DurationVar(&patience, "patience", patience, "how long to wait for anything; lower it to see a failure sooner")
}

// A terminal runs bash scripts as one user, for one test. A script stops at
// the first command that fails, and gets further arguments as $1, $2 and so on.
// On its PATH are kelp, and stock kubectl and helm.
type terminal struct {
	*testhost.User
	t *testing.T
}

var hostCount atomic.Int32

// newHost adds a host that lasts as long as the test.
func newHost(t *testing.T) *testhost.Host {
	t.Helper()
	h := addHost(t)
	t.Cleanup(func() {
		check(t, h.Close())
		// Each home holds a cluster's programs and images.
		check(t, os.RemoveAll(h.Root().Home))
	})
	return h
}

func addHost(t *testing.T) *testhost.Host {
	t.Helper()
	h, err := lan.AddHost(fmt.Sprint("host", hostCount.Add(1)))
	check(t, err)
	return h
}

// newUser logs a new user in. They have kelp, and no cluster yet.
func newUser(t *testing.T, h *testhost.Host, name string, opts testhost.UserOptions) terminal {
	t.Helper()
	u, err := h.AddUser(name, opts)
	check(t, err)
	check(t, u.Install(kelpBinary, "kelp"))
	return terminal{u, t}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		fatalf(t, "%v", err)
	}
}

// in is the same terminal for a subtest.
func (s terminal) in(t *testing.T) terminal { return terminal{s.User, t} }

// step runs a subtest, and ends the test if it fails.
func (s terminal) step(name string, f func(s terminal)) {
	s.t.Helper()
	if !s.t.Run(name, func(t *testing.T) { f(s.in(t)) }) {
		s.t.FailNow()
	}
}

// with is a terminal that also has these variables, each NAME=VALUE.
func (s terminal) with(variables ...string) terminal {
	u := *s.User
	u.Env = slices.Concat(u.Env, variables)
	return terminal{&u, s.t}
}

// write makes a file in the user's home.
func (s terminal) write(name, content string) {
	s.t.Helper()
	check(s.t, s.WriteFile(name, content, 0o644))
}

// result is how a script ended.
type result struct {
	script         string
	stdout, stderr string
	code           int
}

func (r result) String() string {
	return fmt.Sprintf("$ %s\n%s%s(exit %d)", r.script, r.stdout, r.stderr, r.code)
}

func (s terminal) bash(ctx context.Context, script string, args []string) *testhost.Cmd {
	return s.Command(ctx, "bash", append([]string{"-euo", "pipefail", "-c", script, "bash"}, args...)...)
}

// try runs a script that may fail.
func (s terminal) try(script string, args ...string) result {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), patience+time.Minute)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := s.bash(ctx, script, args)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	r := result{script: script, stdout: stdout.String(), stderr: stderr.String(), code: cmd.ProcessState.ExitCode()}
	if len(args) > 0 {
		r.script += fmt.Sprintf("  # with %.200q", args)
	}
	if _, exited := errors.AsType[*exec.ExitError](err); ctx.Err() != nil || err != nil && !exited {
		fatalf(s.t, "%v\ndid not finish: %v", r, errors.Join(ctx.Err(), err))
	}
	remember(s.t, r.String())
	return r
}

// run runs a script that must succeed, and returns its trimmed output.
func (s terminal) run(script string, args ...string) string {
	s.t.Helper()
	r := s.try(script, args...)
	if r.code != 0 {
		fatalf(s.t, "%v", r)
	}
	return strings.TrimSpace(r.stdout)
}

// equals checks a script's whole trimmed output.
func (s terminal) equals(script, want string) {
	s.t.Helper()
	if got := s.run(script); got != want {
		fatalf(s.t, "$ %s\n%s\nwant:\n%s", script, got, want)
	}
}

// prints checks that a script succeeds and that its output has each of want.
func (s terminal) prints(script string, want ...string) {
	s.t.Helper()
	if got := s.run(script); !containsAll(got, want) {
		fatalf(s.t, "$ %s\n%s\nwant output with %q", script, got, want)
	}
}

// fails checks that a script fails and that its standard error has each of want.
func (s terminal) fails(script string, want ...string) result {
	s.t.Helper()
	r := s.try(script)
	if r.code == 0 || !containsAll(r.stderr, want) {
		fatalf(s.t, "%v\nwant a failure with %q", r, want)
	}
	return r
}

// eventually repeats a script until it succeeds with each of want in its output.
func (s terminal) eventually(script string, want ...string) string {
	s.t.Helper()
	var r result
	waitFor(s.t, func() error {
		if r = s.try(script); r.code != 0 || !containsAll(r.stdout, want) {
			return fmt.Errorf("%v\nwant success with %q", r, want)
		}
		return nil
	})
	return strings.TrimSpace(r.stdout)
}

// decode reads a script's output as JSON.
func (s terminal) decode(script string, into any) {
	s.t.Helper()
	out := s.run(script)
	if err := json.Unmarshal([]byte(out), into); err != nil {
		fatalf(s.t, "$ %s\n%s\n%v", script, out, err)
	}
}

// A job is a script in the background. It is killed when the test ends.
type job struct {
	*testhost.Cmd
	t   *testing.T
	log string
}

// start runs a script in the background.
func (s terminal) start(script string, args ...string) job {
	s.t.Helper()
	return s.startWith(script, args, func(*testhost.Cmd) {})
}

func (s terminal) startWith(script string, args []string, adjust func(*testhost.Cmd)) job {
	s.t.Helper()
	log, err := os.CreateTemp(lan.Dir(), "job-*")
	check(s.t, err)
	defer log.Close()
	ctx, cancel := context.WithTimeout(s.t.Context(), 4*patience)
	cmd := s.bash(ctx, script, args)
	cmd.Stdout, cmd.Stderr = log, log
	adjust(cmd)
	s.t.Cleanup(func() {
		cancel()
		_ = cmd.Wait() // a test that cares has called wait
	})
	check(s.t, cmd.Start())
	return job{cmd, s.t, log.Name()}
}

// output is all that the job has printed, errors too.
func (j job) output() string {
	j.t.Helper()
	data, err := os.ReadFile(j.log)
	check(j.t, err)
	return string(data)
}

// await waits until the job has printed want, and returns its output.
func (j job) await(want string) (output string) {
	j.t.Helper()
	waitFor(j.t, func() error {
		if output = j.output(); !strings.Contains(output, want) {
			return fmt.Errorf("want %q from the job, which printed:\n%s", want, output)
		}
		return nil
	})
	return output
}

// wait returns the job's exit code, or -1 if a signal ended it.
func (j job) wait() int {
	_ = j.Wait() // the code says it
	return j.ProcessState.ExitCode()
}

// waitFor repeats a check until it passes, and fails with its last error.
func waitFor(t *testing.T, condition func() error) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for pause := 20 * time.Millisecond; ; pause = min(2*pause, time.Second) {
		err := condition()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			fatalf(t, "after %v: %v", patience, err)
		}
		time.Sleep(pause)
	}
}

func containsAll(s string, want []string) bool {
	return !slices.ContainsFunc(want, func(w string) bool { return !strings.Contains(s, w) })
}
