package image

import (
	"bufio"
	"bytes"
	"compress/bzip2"
	"errors"
	"io"

	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"
)

// maxWindow is that of zstd --long=31, the largest that the program writes.
const maxWindow = 1 << 31

func decompress(r io.Reader) (io.ReadCloser, error) {
	buffered := bufio.NewReaderSize(r, 1<<20)
	magic, err := buffered.Peek(10)
	switch {
	case len(magic) == 0 && errors.Is(err, io.EOF):
		return nil, errors.New("it is empty")
	case bytes.HasPrefix(magic, []byte("\xfd7zXZ\x00")):
		plain, err := xz.NewReader(buffered)
		return io.NopCloser(plain), err
	case bytes.HasPrefix(magic, []byte("BZh")) && bytes.HasSuffix(magic, []byte("1AY&SY")):
		return io.NopCloser(bzip2.NewReader(buffered)), nil
	case compression.DetectCompression(magic) == compression.Zstd:
		plain, err := zstd.NewReader(buffered, zstd.WithDecoderMaxWindow(maxWindow))
		if err != nil {
			return nil, err
		}
		return plain.IOReadCloser(), nil
	case compression.DetectCompression(magic) == compression.Gzip:
		plain, err := gzip.NewReader(buffered)
		return paddedGzip{plain, buffered}, err
	}
	return io.NopCloser(buffered), nil
}

// paddedGzip takes zeros after a member, as the program gzip does.
type paddedGzip struct {
	member *gzip.Reader
	source *bufio.Reader
}

func (g paddedGzip) Close() error { return g.member.Close() }

func (g paddedGzip) Read(p []byte) (int, error) {
	g.member.Multistream(false)
	n, err := g.member.Read(p)
	if errors.Is(err, io.EOF) {
		if err = skipPadding(g.source); err == nil {
			err = g.member.Reset(g.source)
		}
	}
	return n, err
}

// skipPadding reads up to the next byte that is not zero. It returns io.EOF if there is none.
func skipPadding(r *bufio.Reader) error {
	for {
		if b, err := r.ReadByte(); err != nil {
			return err
		} else if b != 0 {
			return r.UnreadByte()
		}
	}
}
