package agent

import (
	"context"
	"errors"
	"io"
	"net"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"kelp/internal/contract/ports"
	"kelp/internal/host/net/dns"
)

func TestLimitsFitTheDescriptors(t *testing.T) {
	for _, files := range []uint64{1023, 1024, 4096, 20000, 524288, 1 << 63} {
		l, err := LimitsFor(files)
		need := fixedDescriptors + 2*(l.Flows+l.API) + dns.Descriptors*l.DNS
		if err != nil || uint64(need) > files || l.Flows < 256 || l.API == 0 || l.DNS == 0 {
			t.Errorf("%d files: got %+v, %v, which needs %d", files, l, err, need)
		}
	}
	if _, err := LimitsFor(256); err == nil {
		t.Error("256 files passed")
	}
}

func TestControlSurvivesBadInput(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "s")
	listener, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	c := newControl(func(_ context.Context, wanted []ports.Listener) []ports.Result {
		return []ports.Result{{ID: strconv.Itoa(len(wanted))}}
	})
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	go func() { _ = c.serve(ctx, listener) }()

	// ask returns how many listeners the agent acted on.
	ask := func(count int) string {
		client, got := ports.NewClient(socket), "no answer"
		client.Set(make([]ports.Listener, count))
		ctx, done := context.WithCancel(ctx)
		defer done()
		client.Run(ctx, func(results []ports.Result) {
			got = results[0].ID
			done()
		})
		return got
	}
	if got := ask(3); got != "3" {
		t.Fatalf("got %s, want 3", got)
	}
	for _, bad := range []string{
		"nonsense\n", `{"listeners":[{"port":65536}]}` + "\n", strings.Repeat("[", 1<<16) + "\n", strings.Repeat(" ", ports.RequestFormat.MaxBytes+3),
		`{"listeners":[` + strings.Repeat("{},", 1<<17) + "{}]}\n",
	} {
		conn, err := net.Dial("unix", socket)
		if err != nil {
			t.Fatal(err)
		}
		stop := context.AfterFunc(ctx, func() { conn.Close() })
		_, _ = io.WriteString(conn, bad) // The agent may hang up before the end.
		if n, err := conn.Read(make([]byte, 1)); n > 0 || errors.Is(err, net.ErrClosed) || c.results()[0].ID != "3" {
			t.Errorf("%.30q: the agent should hang up and keep its listeners; got %v and %v", bad, err, c.results())
		}
		stop()
		conn.Close()
	}
	if got := ask(maxResults + 1); got != strconv.Itoa(maxResults) {
		t.Errorf("got %s, want %d", got, maxResults)
	}
}
