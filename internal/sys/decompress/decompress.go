// Package decompress reads a stream that may be compressed with gzip, zstd, xz or bzip2.
package decompress

import (
	"bufio"
	"bytes"
	"compress/bzip2"
	"errors"
	"io"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"
)

// maxWindow is that of zstd --long=31, the largest that the program writes.
const maxWindow = 1 << 31

// Reader returns the plain content of r. The options apply if that is zstd.
func Reader(r io.Reader, options ...zstd.DOption) (io.ReadCloser, error) {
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
	case isZstd(magic):
		plain, err := zstd.NewReader(buffered, append(options, zstd.WithDecoderMaxWindow(maxWindow))...)
		if err != nil {
			return nil, err
		}
		return plain.IOReadCloser(), nil
	case bytes.HasPrefix(magic, []byte("\x1f\x8b\x08")):
		plain, err := gzip.NewReader(buffered)
		return paddedGzip{plain, buffered}, err
	}
	return io.NopCloser(buffered), nil
}

// isZstd also knows a skippable frame, with which pzstd begins.
func isZstd(magic []byte) bool {
	return bytes.HasPrefix(magic, []byte("\x28\xb5\x2f\xfd")) || len(magic) > 3 && magic[0]&0xf0 == 0x50 && string(magic[1:4]) == "\x2a\x4d\x18"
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
		if err = SkipPadding(g.source); err == nil {
			err = g.member.Reset(g.source)
		}
	}
	return n, err
}

// SkipPadding reads up to the next byte that is not zero. It returns io.EOF if there is none.
func SkipPadding(r *bufio.Reader) error {
	for {
		if b, err := r.ReadByte(); err != nil {
			return err
		} else if b != 0 {
			return r.UnreadByte()
		}
	}
}
