package cli

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"
)

func TestAnInterruptEndsTheWaitForInput(t *testing.T) {
	t.Setenv("KELP_HOME", t.TempDir())
	silent, typist := io.Pipe()
	defer typist.Close()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	for _, line := range []string{"up --config -", "join --token-file -", "join --bootstrap-kubeconfig -"} {
		root := (&app{Streams: Streams{silent, io.Discard, io.Discard}, progress: newProgress(io.Discard)}).command()
		root.SetArgs(strings.Fields(line))
		if err := root.ExecuteContext(ctx); !errors.Is(err, context.Canceled) {
			t.Errorf("kelp %s: %v", line, err)
		}
	}
}

func TestATokenInPlaceOfItsFileIsNotRepeated(t *testing.T) {
	t.Setenv("KELP_HOME", t.TempDir())
	var out strings.Builder
	code := (&app{Streams: Streams{Out: &out, Err: &out}, progress: newProgress(&out)}).run([]string{"join", "--token-file", "kelp1." + strings.Repeat("secret", 100)})
	if code != 2 || strings.Contains(out.String(), "secret") {
		t.Errorf("exit %d: %s", code, &out)
	}
}
