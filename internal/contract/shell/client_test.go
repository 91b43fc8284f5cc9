package shell_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"kelp/internal/contract/shell"
	"kelp/internal/node/boot/shellserver"
	"kelp/internal/sys/supervise"
)

func dial(t *testing.T) net.Conn {
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(t.TempDir(), "s")})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.Close() })
	go (&shellserver.Server{Start: supervise.StartChild, Env: []string{"PATH=" + os.Getenv("PATH")}}).Serve(l)
	conn, err := net.Dial("unix", l.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	return conn
}

func TestStreamsAndExitCodes(t *testing.T) {
	large := make([]byte, 3<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(large)
	sh := func(script string) shell.Request { return shell.Request{Args: []string{"sh", "-c", script}} }
	onTerminal := sh("stty size; echo $TERM")
	onTerminal.Terminal = &shell.Terminal{Name: "vt100", Rows: 7, Cols: 9}
	for name, c := range map[string]struct {
		req                   shell.Request
		stdin, stdout, stderr string
		code                  int
	}{
		"large":        {sh("cat; echo e >&2; exit 3"), string(large), string(large), "e\n", 3},
		"unread input": {sh("echo o"), string(large), "o\n", "", 0},
		"signal":       {sh("kill -TERM $$"), "", "", "", 143},
		"missing":      {shell.Request{Args: []string{"nothing-such"}}, "", "", "kelp: nothing-such: no such command in the node\n", 127},
		"terminal":     {onTerminal, "", "7 9\r\nvt100\r\n", "", 0},
	} {
		var stdout, stderr bytes.Buffer
		code, err := shell.Run(t.Context(), dial(t), c.req, shell.Streams{Stdin: strings.NewReader(c.stdin), Stdout: &stdout, Stderr: &stderr})
		if err != nil || code != c.code || stdout.String() != c.stdout || stderr.String() != c.stderr {
			t.Errorf("%s: code %d, %v, stdout %.40q, stderr %q", name, code, err, stdout.String(), stderr.String())
		}
	}
}

func TestAChildInTheBackgroundDoesNotHoldTheSession(t *testing.T) {
	// cat keeps the output open for as long as the session keeps the input open.
	req := shell.Request{Args: []string{"sh", "-c", "exec 3<&0; cat <&3 & echo o"}}
	stdin, keepOpen := io.Pipe()
	defer keepOpen.Close()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var out bytes.Buffer
	if code, err := shell.Run(ctx, dial(t), req, shell.Streams{Stdin: stdin, Stdout: &out, Stderr: &out}); err != nil || code != 0 || out.String() != "o\n" {
		t.Errorf("code %d, %v, output %q", code, err, &out)
	}
}

func TestBrokenInputIsNotTakenForItsEnd(t *testing.T) {
	broken := errors.New("bad disk")
	_, err := shell.Run(t.Context(), dial(t), shell.Request{Args: []string{"cat"}}, shell.Streams{Stdin: iotest.ErrReader(broken), Stdout: io.Discard})
	if !errors.Is(err, broken) {
		t.Errorf("got %v", err)
	}
}

type canned struct{ io.Reader }

func (canned) Write(p []byte) (int, error) { return len(p), nil }
func (canned) Close() error                { return nil }

// The client reads from the node, which may send anything.
func FuzzClient(f *testing.F) {
	f.Add([]byte{byte(shell.KindStdout), 0, 0, 0, 1, 'x', byte(shell.KindExit), 0, 0, 0, 1, 7})
	f.Add([]byte{byte(shell.KindStderr), 0xff, 0xff, 0xff, 0xff})
	f.Add([]byte{byte(shell.KindExit), 0, 0, 0, 0})
	f.Fuzz(func(t *testing.T, data []byte) {
		var out bytes.Buffer
		code, err := shell.Run(context.Background(), canned{bytes.NewReader(data)}, shell.Request{}, shell.Streams{Stdout: &out, Stderr: &out})
		if out.Len() > len(data) || (err == nil && !bytes.Contains(data, []byte{byte(shell.KindExit), 0, 0, 0, 1, byte(code)})) {
			t.Errorf("%d bytes out, code %d, %v", out.Len(), code, err)
		}
	})
}
