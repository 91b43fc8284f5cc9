package snapshot

import (
	"archive/tar"
	_ "crypto/sha256" // Package digest knows only the hashes that are linked.
	_ "crypto/sha512"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/opencontainers/go-digest"
)

const (
	registryPrefix   = "registry/"
	registryIndex    = registryPrefix + "index.json"
	maxRegistryIndex = 256 << 20
)

var registryBlob = regexp.MustCompile(`^registry/blobs/(sha256/[0-9a-f]{64}|sha384/[0-9a-f]{96}|sha512/[0-9a-f]{128})$`)

func isRegistry(name string) bool { return strings.HasPrefix(name, registryPrefix) }

// visitBlob fails unless one of the registry's blobs has the digest that names it. The
// host takes the names of its blobs on trust.
func visitBlob(h *tar.Header, content io.Reader, visit visitor) error {
	verifier := digest.NewDigestFromEncoded(digest.Algorithm(path.Base(path.Dir(h.Name))), path.Base(h.Name)).Verifier()
	if err := visit("", h, io.TeeReader(content, verifier)); err != nil {
		return err
	} else if _, err := io.Copy(verifier, content); err != nil {
		return err
	} else if !verifier.Verified() {
		return fmt.Errorf("the entry %q does not have that digest", h.Name)
	}
	return nil
}

// addRegistryFile writes one of the registry's entries below dir, unless that is "".
func addRegistryFile(dir string, h *tar.Header, content io.Reader) error {
	if dir == "" {
		return nil
	}
	file := filepath.Join(dir, strings.TrimPrefix(h.Name, registryPrefix))
	if err := os.MkdirAll(filepath.Dir(file), 0o700); err != nil {
		return err
	}
	f, err := os.OpenFile(file, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, content)
	return errors.Join(err, f.Close())
}
