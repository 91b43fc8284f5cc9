package payload

import (
	"archive/zip"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"hash/crc32"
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
	encoder, err := zstd.NewWriter(nil)
	if err != nil {
		return err
	}
	digest := sha256.New()
	err = fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		return packFile(archive, encoder, digest, tree, name)
	})
	if err != nil {
		return err
	}
	if err := archive.SetComment(hex.EncodeToString(digest.Sum(nil)[:12])); err != nil {
		return err
	}
	return archive.Close()
}

func packFile(archive *zip.Writer, encoder *zstd.Encoder, digest io.Writer, tree fs.FS, name string) error {
	info, err := fs.Stat(tree, name)
	if err != nil {
		return err
	}
	content, err := fs.ReadFile(tree, name)
	if err != nil {
		return err
	}
	compressed := compress(encoder, content)
	const zstdVersion = 63 // of the zip format
	header := &zip.FileHeader{
		Name: name, Method: zstd.ZipMethodWinZip, CreatorVersion: zstdVersion, ReaderVersion: zstdVersion,
		CRC32: crc32.ChecksumIEEE(content), UncompressedSize64: uint64(len(content)), CompressedSize64: uint64(len(compressed)),
	}
	header.SetMode(0o644)
	if info.Mode()&0o100 != 0 {
		header.SetMode(0o755)
	}
	out, err := archive.CreateRaw(header)
	if err != nil {
		return err
	}
	_, _ = fmt.Fprintf(digest, "%q %o %d\n", name, header.Mode(), len(content))
	_, _ = digest.Write(content)
	_, err = out.Write(compressed)
	return err
}
