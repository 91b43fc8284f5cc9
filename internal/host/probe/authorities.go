package probe

import (
	"encoding/pem"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// These are the places of crypto/x509, which cannot list what it has read.
var (
	bundleFiles = []string{
		"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem",
		"/etc/pki/tls/cacert.pem", "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "/etc/ssl/cert.pem",
	}
	certificateFolders = []string{"/etc/ssl/certs", "/etc/pki/tls/certs"}
)

// CABundle returns the authorities that a Go program trusts on this host: those of
// the first bundle that exists, and of every file in the folders.
func CABundle() (bundle []byte) {
	files, folders := bundleFiles, certificateFolders
	if file := os.Getenv("SSL_CERT_FILE"); file != "" {
		files = []string{file}
	}
	if list := os.Getenv("SSL_CERT_DIR"); list != "" {
		folders = filepath.SplitList(list)
	}
	seen := map[string]bool{}
	// Only certificates are taken, since a file there may hold a key too.
	add := func(path string) bool {
		data, err := os.ReadFile(path)
		for block, rest := pem.Decode(data); block != nil; block, rest = pem.Decode(rest) {
			if block.Type == "CERTIFICATE" && !seen[string(block.Bytes)] {
				seen[string(block.Bytes)], bundle = true, append(bundle, pem.EncodeToMemory(block)...)
			}
		}
		return err == nil
	}
	for _, file := range files {
		if add(file) {
			break
		}
	}
	for _, folder := range folders {
		entries, _ := os.ReadDir(folder)
		for _, entry := range entries {
			path := filepath.Join(folder, entry.Name())
			// A link within the folder is a second name for one of its files.
			if target, _ := os.Readlink(path); entry.Type().IsRegular() || entry.Type() == fs.ModeSymlink && strings.Contains(target, "/") {
				add(path)
			}
		}
	}
	return bundle
}
