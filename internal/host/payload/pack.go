package payload

import (
	"archive/zip"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"io/fs"

	"github.com/klauspost/compress/zstd"
)

// Pack writes program to w, followed by the files of tree as its payload. The
// same input gives the same bytes.
func Pack(w io.Writer, program io.Reader, tree fs.FS) error {
	offset, err := io.Copy(w, program)
	if err != nil {
		return err
	}
	archive := zip.NewWriter(w)
	archive.SetOffset(offset)
	archive.RegisterCompressor(zstd.ZipMethodWinZip, func(w io.Writer) (io.WriteCloser, error) {
		return zstd.NewWriter(w)
	})
	digest := sha256.New()
	err = fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		return packFile(archive, digest, tree, name)
	})
	if err != nil {
		return err
	}
	if err := archive.SetComment(hex.EncodeToString(digest.Sum(nil)[:12])); err != nil {
		return err
	}
	return archive.Close()
}

func packFile(archive *zip.Writer, digest io.Writer, tree fs.FS, name string) error {
	in, err := tree.Open(name)
	if err != nil {
		return err
	}
	defer in.Close()
	info, err := in.Stat()
	if err != nil {
		return err
	}
	header := &zip.FileHeader{Name: name, Method: zstd.ZipMethodWinZip}
	header.SetMode(0o644)
	if info.Mode()&0o100 != 0 {
		header.SetMode(0o755)
	}
	out, err := archive.CreateHeader(header)
	if err != nil {
		return err
	}
	_, _ = fmt.Fprintf(digest, "%q %o %d\n", name, header.Mode(), info.Size())
	_, err = io.Copy(io.MultiWriter(out, digest), in)
	return err
}
