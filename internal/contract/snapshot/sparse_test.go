package snapshot_test

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"

	"kelp/internal/contract/snapshot"
)

func TestHolesAreNeitherReadNorStored(t *testing.T) {
	data, restored := newData(t), t.TempDir()
	const size = 50 << 30
	f, err := os.Create(filepath.Join(data, claim, "disk"))
	check(t, err)
	defer f.Close()
	check(t, f.Truncate(size))
	random, written := rand.New(rand.NewPCG(3, 4)), map[int64][]byte{0: []byte("first"), size - 4: []byte("last")}
	for i := range int64(40) {
		written[(i+1)<<30+random.Int64N(1<<29)] = bytes.Repeat([]byte{byte(i + 1)}, 1+random.IntN(100_000))
	}
	for offset, piece := range written {
		_, err := f.WriteAt(piece, offset)
		check(t, err)
	}
	put(t, filepath.Join(data, claim, "blank"), "")
	check(t, os.Truncate(filepath.Join(data, claim, "blank"), size))

	file, _ := save(t, data, allVolumes)
	if plain, err := zstd.DecodeTo(nil, file); err != nil || len(plain) > 100<<20 {
		t.Fatalf("the archive has %d bytes: %v", len(plain), err)
	}
	check(t, extract(file, restored, false))
	for _, name := range []string{"disk", "blank"} {
		if info, err := os.Stat(filepath.Join(restored, claim, name)); err != nil || info.Size() != size {
			t.Errorf("%s came back as %v: %v", name, info, err)
		}
	}
	back, err := os.Open(filepath.Join(restored, claim, "disk"))
	check(t, err)
	defer back.Close()
	for offset, piece := range written {
		// With a byte on each side.
		want, got := make([]byte, len(piece)+2), make([]byte, len(piece)+2)
		_, _ = f.ReadAt(want, max(offset-1, 0))
		_, _ = back.ReadAt(got, max(offset-1, 0))
		if !bytes.Equal(got, want) || !bytes.Contains(got, piece) {
			t.Errorf("the %d bytes at %d differ", len(piece), offset)
		}
	}
}

func TestExtentsMustFitTheirFile(t *testing.T) {
	for name, extents := range map[string][]snapshot.Extent{
		"overlapping":    {{0, 4}, {3, 4}},
		"negative":       {{-1, 4}},
		"empty":          {{0, 0}},
		"past the file":  {{98, 4}},
		"overflowing":    {{1<<63 - 1, 4}},
		"past the entry": {{0, 5}},
	} {
		var content bytes.Buffer
		for _, e := range extents {
			check(t, binary.Write(&content, binary.BigEndian, e))
			content.WriteString("data")
		}
		h := &tar.Header{Size: int64(content.Len()), PAXRecords: map[string]string{snapshot.SparseRecord: "100"}}
		if err := snapshot.EachRun(h, &content, func([]byte, int64) error { return nil }); err == nil || !strings.Contains(err.Error(), "does not fit") {
			t.Errorf("%s: %v", name, err)
		}
	}
}
