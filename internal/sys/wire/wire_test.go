package wire

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"testing"
	"testing/iotest"
)

// However a stream is cut into reads, each message within the limit arrives
// whole, and the first one past it is refused.
func TestTheLimitIsExactForEachMessage(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		format := Format[string]{MaxBytes: 2 + random.IntN(2000)}
		var stream bytes.Buffer
		var sent []string
		for range random.IntN(8) {
			size := max(0, format.MaxBytes-2-random.IntN(2)*random.IntN(format.MaxBytes))
			sent = append(sent, strings.Repeat("x", size))
		}
		for _, message := range append(sent, strings.Repeat("x", format.MaxBytes-1+random.IntN(3))) {
			if err := format.Write(&stream, message); err != nil {
				t.Fatal(err)
			}
		}
		reader := format.NewReader([]io.Reader{&stream, iotest.OneByteReader(&stream), iotest.HalfReader(&stream), iotest.DataErrReader(&stream)}[random.IntN(4)])
		for _, want := range sent {
			if got, err := reader.Read(); err != nil || got != want {
				t.Fatalf("with a limit of %d, a message of %d came as %d, %v", format.MaxBytes, len(want)+2, len(got)+2, err)
			}
		}
		if _, err := reader.Read(); !errors.Is(err, ErrTooLarge) {
			t.Fatalf("a message over %d bytes gave %v", format.MaxBytes, err)
		}
	}
}

func TestReadNamesTheFault(t *testing.T) {
	format := Format[[]struct{}]{MaxBytes: 64, MaxValues: 5}
	for text, want := range map[string]error{
		"[{},{},{}]":              nil,
		"\n":                      io.EOF,
		"[{},":                    io.ErrUnexpectedEOF,
		"[{},{},{},{}]\n":         ErrTooLarge,
		strings.Repeat(" ", 1000): ErrTooLarge,
	} {
		if _, err := format.Read(strings.NewReader(text)); !errors.Is(err, want) {
			t.Errorf("%.20q: got %v, want %v", text, err, want)
		}
	}
}

// An earlier kelp ends no line after its request, and then waits for the reply.
func TestAMessageNeedsNoEndOfLine(t *testing.T) {
	waiting := io.MultiReader(strings.NewReader(`{"a":1}`), iotest.ErrReader(errors.New("read on")))
	if got, err := (Format[map[string]int]{MaxBytes: 64}).Read(waiting); err != nil || got["a"] != 1 {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestACallOutlivesAnAbandonedOne(t *testing.T) {
	parent, child, err := Socketpair()
	if err != nil {
		t.Fatal(err)
	}
	defer parent.Close()
	defer child.Close()
	double := Call[int, int]{Format[int]{MaxBytes: 8}, Format[int]{MaxBytes: 8}}
	dial := func() net.Conn {
		conn, err := Dial(parent)
		if err != nil {
			t.Fatal(err)
		}
		return conn
	}
	gaveUp := errors.New("gave up")
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(gaveUp)
	if _, err := double.Do(ctx, dial(), 1); !errors.Is(err, gaveUp) {
		t.Errorf("with no child: %v", err)
	}

	ctx, cancel = context.WithCancelCause(t.Context())
	served := make(chan error)
	go func() {
		served <- Serve(ctx, child, func(conn io.ReadWriter) {
			_ = double.Answer(conn, func(n int) (int, error) { return 2 * n, nil })
		})
	}()
	if got, err := double.Do(ctx, dial(), 21); err != nil || got != 42 {
		t.Errorf("got %d, %v", got, err)
	}
	cancel(nil)
	if err := <-served; err != nil {
		t.Error(err)
	}
}

// Whatever is sent, a Read takes in no more than its limit allows, and what it
// returns can be sent on.
func FuzzReader(f *testing.F) {
	f.Add([]byte("{\"a\":[1,2]}\n\"b\"\ntrue 12 null"), uint8(16))
	f.Add([]byte("1234567890"), uint8(4))
	f.Add([]byte("[[[[[[[[{},{}"), uint8(200))
	f.Fuzz(func(t *testing.T, stream []byte, limit uint8) {
		source := bytes.NewReader(stream)
		reader := Format[any]{MaxBytes: int(limit), MaxValues: 16}.NewReader(source)
		for {
			before := source.Len()
			message, err := reader.Read()
			if taken := before - source.Len(); taken > int(limit)+2 {
				t.Fatalf("took %d bytes with a limit of %d", taken, limit)
			} else if err != nil {
				return
			}
			roomy := Format[any]{MaxBytes: 1 << 16}
			if _, err := roomy.Read(roomy.Input(message)); err != nil {
				t.Fatalf("%v cannot be sent on: %v", message, err)
			}
		}
	})
}
