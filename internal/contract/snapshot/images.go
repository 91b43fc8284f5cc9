package snapshot

import (
	"archive/tar"
	"io"
	"regexp"
	"runtime"
	"strings"

	"kelp/internal/contract/nodefs"
)

// ImagesPrefix starts the entries of the loaded images, which are an OCI layout.
const ImagesPrefix = "images/"

var imageEntry = regexp.MustCompile(`^images/(oci-layout|index\.json|blobs/sha(256|384|512)/[0-9a-f]{64,128})$`)

// PendingImages is the OCI archive from which a restored node loads its images.
const PendingImages = nodefs.Data + "/restore-images.tar"

// CopyEntry is WriteFile for content that is read.
func CopyEntry(out *tar.Writer, name string, size int64, content io.Reader) error {
	if err := out.WriteHeader(FixedHeader(name, size)); err != nil {
		return err
	}
	_, err := io.CopyN(out, content, size)
	return err
}

// FileWriter takes a file of size bytes.
type FileWriter = func(name string, size int64, content io.Reader) error

// ImagesFit reports whether the node has images that this machine can run.
func (c *Contents) ImagesFit() bool {
	return c.ImageBytes > 0 && c.Machine.Architecture == runtime.GOARCH
}

// addImageFile moves an entry, if it is of an image, to an OCI archive.
func addImageFile(archive *tar.Writer, h *tar.Header, content io.Reader) error {
	if name, ok := strings.CutPrefix(h.Name, ImagesPrefix); ok {
		return CopyEntry(archive, name, h.Size, content)
	}
	return nil
}
