package fanout

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"
)

func TestReadersThatQuitOrStallAreLeftBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stream := make([]byte, 5*blockSize+17)
		_, _ = rand.NewChaCha8([32]byte{}).Read(stream)
		var quick, slow bytes.Buffer
		var stalled error
		Run(t.Context(), bytes.NewReader(stream), time.Minute, []Reader{
			func(context.Context, io.Reader) {},
			func(_ context.Context, r io.Reader) { _, _ = io.Copy(&quick, r) },
			func(_ context.Context, r io.Reader) { _, _ = io.CopyN(io.Discard, r, blockSize+1) },
			func(ctx context.Context, _ io.Reader) { <-ctx.Done(); stalled = context.Cause(ctx) },
			func(_ context.Context, r io.Reader) {
				for err := error(nil); err == nil; _, err = io.CopyN(&slow, r, blockSize) {
					time.Sleep(50 * time.Second)
				}
			},
		})
		if !bytes.Equal(quick.Bytes(), stream) || !bytes.Equal(slow.Bytes(), stream) {
			t.Errorf("of %d bytes, the quick reader got %d and the slow one %d", len(stream), quick.Len(), slow.Len())
		}
		if !strings.Contains(stalled.Error(), "no data for 1m") {
			t.Errorf("the stalled reader ended with: %v", stalled)
		}
	})
}

func TestABrokenSourceDoesNotPassForAWholeOne(t *testing.T) {
	broken := errors.New("broken")
	var got error
	Run(t.Context(), io.MultiReader(strings.NewReader("start"), iotest.ErrReader(broken)), time.Hour, []Reader{
		func(_ context.Context, r io.Reader) { _, got = io.ReadAll(r) },
	})
	if !errors.Is(got, broken) {
		t.Errorf("the reader got %v", got)
	}
}

func TestTheSourceIsReadNoFasterThanItIsTaken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := bytes.NewReader(make([]byte, 10*blockSize))
		Run(t.Context(), source, time.Hour, []Reader{func(context.Context, io.Reader) {
			synctest.Wait()
			if ahead := source.Size() - int64(source.Len()); ahead != blockSize {
				t.Errorf("%d bytes were read ahead", ahead)
			}
		}})
	})
}
