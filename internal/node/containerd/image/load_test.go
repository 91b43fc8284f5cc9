package image

import (
	"archive/tar"
	"compress/flate"
	"compress/gzip"
	"io"
	"syscall"
	"testing"

	"github.com/klauspost/compress/zstd"
)

func TestTheDecodersErrorsPassForCorruption(t *testing.T) {
	for _, err := range []error{
		io.ErrUnexpectedEOF, tar.ErrHeader, gzip.ErrHeader, gzip.ErrChecksum, flate.CorruptInputError(1), zstd.ErrCRCMismatch, zstd.ErrMagicMismatch,
	} {
		if !corruption.MatchString(err.Error()) {
			t.Errorf("%q does not", err)
		}
	}
	if corruption.MatchString(syscall.ENOSPC.Error()) {
		t.Error("a full disk does")
	}
}
