//go:build vm

package vm

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/crypto/ssh"

	"kelp/test/images"
)

// A terminal runs bash scripts for a test.
type terminal struct {
	t       *testing.T
	execute func(ctx context.Context, script string, stdin io.Reader, stdout, stderr io.Writer) error
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func quote(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }

// try returns a script's trimmed output, and an error that shows all it printed.
func (s terminal) try(script string, stdin io.Reader) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience+time.Minute)
	defer cancel()
	var stdout, stderr bytes.Buffer
	err := s.execute(ctx, "set -euo pipefail\n"+script, stdin, &stdout, &stderr)
	if err != nil {
		err = fmt.Errorf("$ %s\n%s%s%w", script, &stdout, &stderr, err)
	}
	return strings.TrimSpace(stdout.String()), err
}

// expect fails unless a script succeeds with each of want in its output.
func (s terminal) expect(script string, want []string) (string, error) {
	out, err := s.try(script, nil)
	if err == nil && slices.ContainsFunc(want, func(w string) bool { return !strings.Contains(out, w) }) {
		err = fmt.Errorf("$ %s\n%s\nwant output with %q", script, out, want)
	}
	return out, err
}

// run runs a script that must succeed with each of want in its output.
func (s terminal) run(script string, want ...string) string {
	s.t.Helper()
	out, err := s.expect(script, want)
	check(s.t, err)
	return out
}

// equals checks a script's whole output.
func (s terminal) equals(script, want string) {
	s.t.Helper()
	if got := s.run(script); got != want {
		s.t.Fatalf("$ %s\n%s\nwant:\n%s", script, got, want)
	}
}

// fails checks that a command fails, and prints each of want.
func (s terminal) fails(command string, want ...string) {
	s.t.Helper()
	s.run("if "+command+" 2>&1; then exit 1; fi", want...)
}

// eventually repeats run until it passes.
func (s terminal) eventually(script string, want ...string) (out string) {
	s.t.Helper()
	waitFor(s.t, func() (err error) {
		out, err = s.expect(script, want)
		return err
	})
	return out
}

// feed runs a script with a file of the machine's as its input.
func (s terminal) feed(path, script string) {
	s.t.Helper()
	file, err := os.Open(path)
	check(s.t, err)
	defer file.Close()
	_, err = s.try(script, file)
	check(s.t, err)
}

func waitFor(t *testing.T, condition func() error) {
	t.Helper()
	began := time.Now()
	for pause, reported := 200*time.Millisecond, began; ; pause = min(2*pause, 10*time.Second) {
		err := condition()
		if err == nil {
			return
		} else if time.Since(began) > patience {
			t.Fatalf("after %v: %v", patience, err)
		} else if time.Since(reported) > 2*time.Minute {
			t.Logf("still waiting: %v", err)
			reported = time.Now()
		}
		time.Sleep(pause)
	}
}

// A login is one SSH connection to the guest, and so one session of logind.
type login struct {
	terminal
	client *ssh.Client
}

func logIn(t *testing.T, user string) login {
	t.Helper()
	var client *ssh.Client
	waitFor(t, func() (err error) {
		client, err = connect(context.Background(), user)
		return err
	})
	t.Cleanup(func() { client.Close() })
	return login{terminal{t, func(ctx context.Context, script string, stdin io.Reader, stdout, stderr io.Writer) error {
		session, err := client.NewSession()
		if err != nil {
			return err
		}
		defer session.Close()
		defer context.AfterFunc(ctx, func() { client.Close() })()
		session.Stdin, session.Stdout, session.Stderr = stdin, stdout, stderr
		return session.Run(script)
	}}, client}
}

func (l login) logOut() { l.client.Close() }

var installed sync.Once

// asRoot logs the admin in, who has installed kelp.
func asRoot(t *testing.T) login {
	t.Helper()
	root := logIn(t, "root")
	installed.Do(func() {
		const kelp = "../../bin/kelp"
		info, err := os.Stat(kelp)
		check(t, err)
		stamp := fmt.Sprintf("@%d", info.ModTime().Unix())
		if root.run("stat -c @%Y /usr/local/bin/kelp || true") != stamp {
			root.feed(kelp, "cd /usr/local/bin; cat >new; chmod 755 new; touch -d "+stamp+" new; mv new kelp")
		}
	})
	return root
}

// newUser logs in a user who has what Debian gives everyone, and no more.
func newUser(root login, name string) login {
	t := root.t
	t.Helper()
	root.run("id " + name + " || useradd -m -s /bin/bash " + name)
	t.Cleanup(func() {
		if t.Failed() {
			out, _ := logIn(t, name).try(`set +e; exec 2>&1; kelp status; kelp logs --tail 20 | cut -c -400; journalctl --user -n 20`, nil)
			t.Log(out)
		}
		logIn(t, "root").run("loginctl disable-linger " + name + "; loginctl kill-user -s KILL " + name + " || true")
	})
	return logIn(t, name)
}

// up is kelp up with time for a slow guest.
const up = "kelp up --timeout 30m"

// serverImage has busybox, and runs test/images/server.
const serverImage = "localhost/server:1"

func (l login) loadImage() {
	l.t.Helper()
	archive, err := images.Server.Archive(l.t.Context(), images.DockerArchive, serverImage)
	check(l.t, err)
	l.feed(archive, "kelp image load -")
}

// kube is a terminal on the machine, where kubectl is quick, that reaches the
// user's cluster through their login.
type kube struct{ terminal }

func (l login) kube() kube {
	t := l.t
	t.Helper()
	config := l.run("cat ~/.kube/config")
	server := regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(config)
	tunnel, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { tunnel.Close() })
	go func() {
		for {
			near, err := tunnel.Accept()
			if err != nil {
				return
			}
			go func() {
				defer near.Close()
				if far, err := l.client.Dial("tcp", server); err == nil {
					go func() { _, _ = io.Copy(far, near); far.Close() }()
					_, _ = io.Copy(near, far)
				}
			}()
		}
	}()
	dir := t.TempDir()
	path := filepath.Join(dir, "config")
	check(t, os.WriteFile(path, []byte(strings.ReplaceAll(config, server, tunnel.Addr().String())), 0o600))
	return kube{terminal{t, func(ctx context.Context, script string, stdin io.Reader, stdout, stderr io.Writer) error {
		cmd := exec.CommandContext(ctx, "bash", "-c", script)
		cmd.Env = append(os.Environ(), "KUBECONFIG="+path, "KUBECACHEDIR="+dir, "NO_PROXY=127.0.0.1")
		cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = stdin, stdout, stderr, time.Second
		return cmd.Run()
	}}}
}

// apply creates objects. A slow API server may time out, so it tries again.
func (k kube) apply(manifest string) {
	k.t.Helper()
	waitFor(k.t, func() error {
		_, err := k.try("kubectl apply --server-side --validate=false -f -", strings.NewReader(manifest))
		return err
	})
}

// pod is the manifest of a pod with the label run=NAME and one container. Its
// arguments are further fields of the spec and of the container, in flow style.
func pod(name, spec, container string) string {
	return fmt.Sprintf(`---
apiVersion: v1
kind: Pod
metadata: {name: %s, labels: {run: %[1]s}}
spec: {terminationGracePeriodSeconds: 1, containers: [{name: main, image: %q, %s}], %s}
`, name, serverImage, container, spec)
}

// awaitReady waits until a command can be run in each pod.
func (k kube) awaitReady(pods ...string) {
	k.t.Helper()
	for _, name := range pods {
		k.eventually("kubectl get pod "+name+" -o jsonpath='{.status.conditions[?(@.type==\"Ready\")].status} {.status.containerStatuses[0].state}'", "True")
		k.eventually(in(name, "true"))
	}
}

// in is the command that runs a script in a pod.
func in(pod, script string) string { return "kubectl exec " + pod + " -- sh -c " + quote(script) }

// step runs a subtest with terminals of its own.
func step(l login, k kube, name string, f func(s login, k kube)) {
	l.t.Run(name, func(t *testing.T) {
		l.t, k.t = t, t
		f(l, k)
	})
}
