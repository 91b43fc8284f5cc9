package health

import (
	"context"
	"encoding/json"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"kelp/internal/sys/unixsock"
)

func says(r Report) Check { return Check{Run: func(context.Context) Report { return r }} }

func TestRunNamesWhatDoesNotAnswer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release := make(chan struct{})
		defer close(release)
		began := time.Now()
		got := Run(t.Context(), time.Second,
			Check{"deaf", func(context.Context) Report { <-release; return Report{} }},
			says(Problem("full")),
			Check{"slow", func(ctx context.Context) Report { <-ctx.Done(); return Problem("%v", ctx.Err()) }},
			says(Warning("nearly full")),
			says(Report{}))
		want := Report{[]string{"deaf does not answer within 1s", "full", "slow does not answer within 1s"}, []string{"nearly full"}}
		if !reflect.DeepEqual(got, want) || time.Since(began) != time.Second {
			t.Errorf("got %q after %s, want %q", got, time.Since(began), want)
		}
	})
}

func openTemp(t *testing.T) *os.File {
	dir, err := os.Open(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { dir.Close() })
	return dir
}

func TestEachQuestionRunsTheChecks(t *testing.T) {
	dir := openTemp(t)
	var s Server
	if err := s.Listen(dir.Name(), "node"); err != nil {
		t.Fatal(err)
	}
	if got, err := Ask(t.Context(), dir, "node"); err != nil || !reflect.DeepEqual(got, Report{}) {
		t.Errorf("with no checks: %q, %v", got, err)
	}
	s.Add(says(Problem("full")))
	if got, err := Ask(t.Context(), dir, "node"); err != nil || !reflect.DeepEqual(got, Problem("full")) {
		t.Errorf("with a problem: %q, %v", got, err)
	}
	if _, err := Ask(t.Context(), dir, "containerd"); err == nil {
		t.Error("a process that does not listen has answered")
	}
}

func TestAnswersAreBounded(t *testing.T) {
	dir := openTemp(t)
	listener, err := unixsock.Listen(dir, socketName("node"))
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	ask := func(answer string) (Report, error) {
		go func() {
			if conn, err := listener.Accept(); err == nil {
				_, _ = conn.Write([]byte(answer))
				conn.Close()
			}
		}()
		return Ask(t.Context(), dir, "node")
	}
	rude, _ := json.Marshal(Report{slices.Repeat([]string{"a\x1b[2J\nState:\trunning"}, 100), []string{strings.Repeat("x", 5000)}})
	want := Report{slices.Repeat([]string{"a[2J State: running"}, maxEntries), []string{strings.Repeat("x", maxEntry)}}
	if got, err := ask(string(rude)); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %q, %v", got, err)
	}
	for _, answer := range []string{"", "ok", `{"problems": 1}`, `{"warnings": ["` + strings.Repeat("x", answerFormat.MaxBytes) + `"]}`} {
		if got, err := ask(answer); err == nil {
			t.Errorf("%.20q passed for %.20q", answer, got)
		}
	}
}
