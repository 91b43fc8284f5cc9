package packet

import (
	"bytes"
	"math/rand/v2"
	"testing"
)

const joinLimit = 65000

func cutUp(b []byte) (segments [][]byte) {
	for i := range Segments(b) {
		segments = append(segments, AppendSegment(nil, b, i))
	}
	return segments
}

func TestBurstsAreCutAndJoined(t *testing.T) {
	source := rand.NewChaCha8([32]byte{})
	random := rand.New(source)
	for round := range 200 {
		ends, size := [][2]string{{"10.0.0.1", "10.0.0.2"}, {"fd00::1", "fd00::2"}}[round%2], minSegment+random.IntN(1400)
		data := make([]byte, size+1+random.IntN(40*size))
		_, _ = source.Read(data)
		whole := segment(ends[0], ends[1], flagACK|flagPSH, data...)
		Pack(whole, Offload{Segment: size})

		var joined []byte
		segments := cutUp(whole)
		for i, s := range segments {
			p, _ := parseBurst(s)
			last := i == len(segments)-1
			if !bytes.Equal(p.data, data[i*size:min((i+1)*size, len(data))]) || be.Uint32(p.tcp[4:]) != uint32(1+i*size) ||
				(p.tcp[13]&flagPSH != 0) != last || Segments(s) != 1 || len(p.ip) == ipv4Size && fold(sum(p.ip)) != 0 {
				t.Fatalf("segment %d of %d has the headers %x %x", i, len(segments), p.ip, p.tcp)
			}
			if ok := i == 0; ok {
				joined = s
			} else if joined, ok = Join(joined, s, joinLimit); !ok {
				t.Fatalf("segment %d of %d does not join", i, len(segments))
			}
		}
		if !bytes.Equal(joined, whole) {
			t.Fatalf("the joined burst begins %x, want %x", joined[:68], whole[:68])
		}
	}
}

func TestOnlyTheFollowingSegmentJoins(t *testing.T) {
	whole := segment("10.0.0.1", "10.0.0.2", flagACK|flagFIN|flagCWR, make([]byte, 400)...)
	Pack(whole, Offload{Segment: 100})
	s := cutUp(whole)
	for i, want := range []byte{flagACK | flagCWR, flagACK, flagACK, flagACK | flagFIN} {
		if got := s[i][ipv4Size+13]; got != want {
			t.Errorf("segment %d has the flags %#x, want %#x", i, got, want)
		}
	}
	joins := func(a, b []byte, limit int) bool {
		got, ok := Join(bytes.Clone(a), b, limit)
		if !ok && !bytes.Equal(got, a) {
			t.Error("a packet that took no other has changed")
		}
		return ok
	}
	if !joins(s[1], s[2], joinLimit) || joins(s[1], s[2], len(s[1])+99) || joins(s[2], s[1], joinLimit) || joins(s[0], s[1], joinLimit) || joins(s[2], s[3], joinLimit) {
		t.Error("the limit, the order or a flag is overlooked")
	}
	for name, at := range map[string]int{"ECN": 1, "TTL": 8, "source": 15, "destination": 19, "port": 21, "sequence": 27, "acknowledgement": 31, "window": 35, "option": 47} {
		other := bytes.Clone(s[2])
		if other[at]++; joins(s[1], other, joinLimit) {
			t.Errorf("a segment with another %s joins", name)
		}
	}
}

func FuzzSegments(f *testing.F) {
	whole := segment("fd00::1", "fd00::2", flagACK, make([]byte, 200)...)
	Pack(whole, Offload{Segment: 100})
	f.Add(whole, whole)
	f.Add(cutUp(whole)[0], cutUp(whole)[1])
	f.Fuzz(func(t *testing.T, a, b []byte) {
		if Segments(a) > 1 {
			for _, s := range cutUp(a) {
				if len(s) >= len(a) || Destination(s) != Destination(a) {
					t.Errorf("%x came of %x", s, a)
				}
			}
		}
		if got, ok := Join(bytes.Clone(a), b, joinLimit); ok && (len(got) > joinLimit || Destination(got) != Destination(b)) {
			t.Errorf("%x came of %x and %x", got, a, b)
		}
	})
}
